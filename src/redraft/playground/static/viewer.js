// Draws decodings forward by forward. Text only ever enters the page through textContent.
"use strict";

const FRAME_MS = 140;

function element(tag, className, text) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  if (text !== undefined) node.textContent = text;
  return node;
}

// One decoding: its frames so far, and the canvas as it stood after any of them.
class Pane {
  constructor(parent, heading) {
    this.canvas = element("div", "canvas");
    this.status = element("p", "status");
    this.figures = element("p", "figures");
    const section = element("section", "pane");
    section.append(heading, this.canvas, this.status, this.figures);
    parent.append(section);
    this.clear();
  }

  clear() {
    this.frames = [];
    this.drawn = null;
    this.figures.className = "figures";
    for (const node of [this.canvas, this.status, this.figures]) node.replaceChildren();
  }

  finish({ completion_tokens: tokens, forwards, seconds }) {
    this.figures.replaceChildren();
    for (const [value, unit] of [
      [tokens, "tokens"],
      [forwards, "forwards"],
      [(tokens / forwards).toFixed(1), "tokens/forward"],
      [Math.round(tokens / seconds).toLocaleString("en"), "tokens/s"],
    ]) {
      const figure = element("span", "", ` ${unit}`);
      figure.prepend(element("b", "", value));
      this.figures.append(figure);
    }
  }

  fail(message) {
    this.figures.className = "figures error";
    this.figures.textContent = message;
  }

  cellsAfter(count) {
    const cells = [];
    for (const frame of this.frames.slice(0, count)) {
      frame.texts.forEach((text, index) => {
        const at = frame.start + index;
        cells[at] = {
          text,
          confidence: frame.confidence[index],
          end: frame.ends.includes(at),
          revised: frame.revised.includes(at) || cells[at]?.revised,
          reopened: frame.remasked.includes(at) || cells[at]?.reopened,
        };
      });
    }
    // The end tokens that pad the last block are shown as one.
    while (cells.at(-1)?.end && cells.at(-2)?.end) cells.pop();
    return cells;
  }

  draw(step) {
    const count = Math.min(step, this.frames.length);
    if (count === this.drawn || !count) return;
    this.drawn = count;
    this.canvas.replaceChildren(...this.cellsAfter(count).map(drawCell));
    const { rollback, revised, remasked } = this.frames[count - 1];
    let news = revised.length ? `: revised ${revised.length}` : "";
    if (rollback) news = `: rolled back, re-masking ${remasked.length}`;
    this.status.textContent = `Step ${count}${news}`;
  }
}

function drawCell({ text, confidence, end, revised, reopened }) {
  const node = element("span", text === null ? "mask" : "token", end ? "∎" : (text ?? ""));
  node.classList.toggle("revised", Boolean(revised));
  node.classList.toggle("reopened", Boolean(reopened));
  if (confidence !== null) {
    node.style.setProperty("--doubt", 1 - confidence);
    node.title = `confidence ${confidence}`;
  }
  return node;
}

// Plays panes in step with each other, slowly enough to follow, and lets the user scrub.
class Player {
  constructor(parent, panes) {
    this.panes = panes;
    this.button = element("button", "play");
    this.slider = Object.assign(element("input"), { type: "range", min: 1, max: 1, ariaLabel: "Step" });
    const legend = element("p", "legend");
    for (const [kind, label] of [
      ["mask", "mask"],
      ["token doubtful", "low confidence"],
      ["token revised", "revised"],
      ["token reopened", "rolled back"],
    ]) {
      const entry = element("span", "", ` ${label}`);
      entry.prepend(element("span", kind, kind === "mask" ? "" : "abc"));
      legend.append(entry);
    }
    parent.append(this.button, this.slider, legend);

    this.button.onclick = () => (this.step >= this.length ? this.restart() : this.setPlaying(!this.playing));
    this.slider.oninput = () => {
      this.playing = false;
      this.seek(this.slider.valueAsNumber);
    };
    setInterval(() => this.seek(this.step + (this.playing ? 1 : 0)), FRAME_MS);
    this.restart();
  }

  get length() {
    return Math.max(...this.panes.map((pane) => pane.frames.length));
  }

  restart() {
    this.step = 0;
    this.setPlaying(true);
  }

  setPlaying(playing) {
    this.playing = playing;
    this.seek(this.step);
  }

  seek(step) {
    this.step = Math.min(step, this.length);
    this.slider.max = this.length;
    this.slider.value = this.step;
    this.slider.disabled = this.button.disabled = !this.length;
    const label = this.step >= this.length ? "Replay" : this.playing ? "Pause" : "Play";
    if (this.button.textContent !== label) this.button.textContent = label;
    for (const pane of this.panes) pane.draw(this.step);
  }
}
