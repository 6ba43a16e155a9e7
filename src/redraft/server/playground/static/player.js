// Plays panes in step with each other, and lets the user scrub.
"use strict";

const TICK_MS = 50;
const STEP_MS = 250; // a pace that the eye can follow
const SLOW_STEP_MS = 600;
const SHORTEST_SHOW_MS = 2000; // an answer that took an instant may be stretched to this

const LEGEND = {
  mask: "a mask: not written yet, and fuller when the model is surer",
  doubtful: "the model was unsure",
  revised: "revised",
  reopened: "rolled back",
  accepted: "drafted and accepted",
  rejected: "drafted and rejected",
  end: "the end",
};

// Diffusion brings masks and revisions, and speculative decoding brings drafts.
function drawLegend(parent, { masks, drafts }) {
  const marks = [
    "doubtful",
    ...(masks ? ["mask", "revised", "reopened"] : []),
    ...(drafts ? ["accepted", "rejected"] : []),
    "end",
  ];
  parent.replaceChildren(
    ...marks.map((mark) => {
      const entry = element("span", "", ` ${LEGEND[mark]}`);
      const sample = { mask: "░", end: "∎" }[mark] ?? "abc";
      entry.prepend(element("span", mark === "mask" ? mark : `token ${mark}`, sample, { ariaHidden: "true" }));
      return entry;
    }),
    element("span", "", "A forward is one run of the model, so fewer is usually faster."),
  );
}

class Player {
  constructor(parent, panes) {
    this.panes = panes;
    this.live = false; // whether more frames may come
    this.button = element("button", "play", "", { type: "button" });
    this.slider = element("input", "", "", { type: "range", min: 1, max: 1, ariaLabel: "Step" });
    this.slow = element("input", "", "", { type: "checkbox" });
    const slowLabel = element("label", "", " Slow");
    slowLabel.prepend(this.slow);
    parent.append(this.button, this.slider, slowLabel);

    this.button.onclick = () => (this.playing ? this.pauseAt(this.position) : this.resume());
    this.slider.oninput = () => this.pauseAt(this.slider.valueAsNumber);
    this.pauseAt(0);
  }

  get length() {
    return Math.max(...this.panes.map((pane) => pane.frames.length));
  }

  // Follows frames as they arrive, until `settle`.
  follow() {
    this.live = true;
    this.position = 1;
    this.play(SHORTEST_SHOW_MS);
  }

  settle() {
    this.live = false;
    this.draw();
  }

  // A replay takes no longer than the decoding did.
  resume() {
    if (this.position >= this.length && !this.live) this.position = 1;
    const took = 1000 * Math.max(...this.panes.map((pane) => pane.seconds));
    this.play(Math.max(took, SHORTEST_SHOW_MS) * (1 - (this.position - 1) / (this.length || 1)));
  }

  play(milliseconds) {
    this.playing = true;
    this.ticked = performance.now();
    this.deadline = this.ticked + milliseconds;
    this.timer ??= setInterval(() => this.tick(), TICK_MS);
    this.draw();
  }

  pauseAt(position) {
    this.playing = false;
    this.position = position;
    this.draw();
  }

  tick() {
    const now = performance.now();
    const elapsed = now - this.ticked;
    if (this.playing) {
      // Fast enough to have caught up by the deadline. After it, a frame is shown as soon as it arrives.
      const hurried = (this.length - this.position) * (now < this.deadline ? elapsed / (this.deadline - this.ticked) : 1);
      const steps = this.slow.checked ? elapsed / SLOW_STEP_MS : Math.max(elapsed / STEP_MS, hurried);
      this.position = Math.max(Math.min(this.position + steps, this.length), 1);
    }
    this.ticked = now;
    this.draw();
    if (!this.playing && !this.live) this.timer = clearInterval(this.timer);
  }

  draw() {
    const ended = this.position >= this.length && !this.live;
    if (ended) this.playing = false;
    const step = Math.floor(this.position);
    this.slider.max = this.length;
    this.slider.value = step;
    this.slider.disabled = this.button.disabled = !this.length;
    const label = ended ? "Replay" : this.playing ? "Pause" : "Play";
    if (this.button.textContent !== label) this.button.textContent = label;
    for (const pane of this.panes) pane.draw(step);
  }
}
