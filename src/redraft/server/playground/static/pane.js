// Draws one decoding at any of its steps. Text only ever enters the page as text, never as markup.
"use strict";

function element(tag, className = "", text = "", properties = {}) {
  return Object.assign(document.createElement(tag), className && { className }, { textContent: text }, properties);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// For each way to end: the mark after the text, and what it means.
const ENDINGS = {
  end_token: ["∎", "The model ended its answer."],
  stop_string: ["∎ stop string", "The answer ended at the stop string."],
  length: ["… cut off", "Cut off at the token limit, before the model had finished."],
  stopped: ["… stopped", "Stopped, so the answer is unfinished."],
  failed: ["… unfinished", ""],
};

// A frame's `texts` replace everything from its `start` on; null is a mask.
class Pane {
  constructor(parent, label) {
    this.heading = element("h2", "decoder");
    this.canvas = element("div", "canvas", "", { dir: "auto", tabIndex: 0, role: "region", ariaLabel: label });
    // What follows the draft is drawn by the style sheet, so that the canvas holds the draft's text alone.
    this.tail = element("span", "tail");
    this.status = element("p", "status");
    this.outcome = element("p", "outcome", "", { role: "status" });
    this.error = element("p", "error", "", { role: "alert" });
    this.figures = element("p", "figures");
    this.section = element("section", "pane");
    this.footer = element("footer");
    this.footer.append(this.outcome);
    this.section.append(this.heading, this.canvas, this.status, this.figures, this.footer, this.error);
    parent.append(this.section);
    this.begin("");
  }

  begin(heading) {
    this.heading.textContent = heading;
    this.frames = [];
    this.seconds = 0;
    this.interruption = null;
    for (const node of [this.status, this.outcome, this.error, this.figures]) node.replaceChildren();
    this.rewind();
  }

  finish({ completion_tokens: tokens, forwards, seconds }) {
    this.seconds = seconds;
    const { ending } = this.frames.at(-1);
    this.outcome.textContent = ENDINGS[ending][1] + (tokens ? "" : " It is empty.");
    const speed = tokens / seconds;
    const figures = [
      counted(tokens, "token"),
      counted(forwards, "forward"),
      `${(tokens / forwards).toFixed(1)} tokens/forward`,
      `${speed.toLocaleString("en", { maximumFractionDigits: speed < 100 ? 1 : 0 })} tokens/s`,
    ];
    const accepted = this.frames.reduce((sum, frame) => sum + frame.accepted.length, 0);
    const rejected = this.frames.reduce((sum, frame) => sum + frame.rejected.tokens, 0);
    if (accepted + rejected) figures.push(`${counted(accepted, "drafted token")} accepted`, `${rejected} rejected`);
    for (const figure of figures) {
      const value = figure.split(" ")[0];
      const node = element("span", "", figure.slice(value.length));
      node.prepend(element("b", "", value));
      this.figures.append(node, " ");
    }
  }

  // `kind` is "stopped" or "failed".
  interrupt(kind) {
    this.interruption = kind;
    this.outcome.textContent = ENDINGS[kind][1];
    this.drawTail();
  }

  rewind() {
    this.drawn = 0; // frames
    this.nodes = []; // one for each position
    this.marks = { revised: new Set(), reopened: new Set(), accepted: new Set() };
    this.canvas.replaceChildren(this.tail);
    this.drawTail();
  }

  draw(step) {
    const count = Math.min(step, this.frames.length);
    if (count === this.drawn) return;
    if (count < this.drawn) this.rewind();
    const cells = this.advanceTo(count);
    const first = this.frames.slice(this.drawn, count).reduce((least, { start }) => Math.min(least, start), Infinity);
    for (const node of this.nodes.splice(first)) node.remove();
    for (let at = first; at < cells.length; at++) {
      this.nodes.push(this.drawCell(cells[at], at));
      this.tail.before(this.nodes[at]);
    }
    this.drawn = count;
    this.drawTail();
    if (!count) return;
    this.status.textContent = `Step ${count}${newsOf(this.frames[count - 1])}`;
    // In a long answer, follow the place where the writing goes on.
    const place = this.nodes.slice(first).find((node) => node.matches(".mask")) ?? this.tail;
    this.canvas.scrollTop = place.offsetTop - this.canvas.clientHeight * 0.6;
  }

  // Gives the cells that the frames not yet drawn leave, by position.
  advanceTo(count) {
    const cells = [];
    for (const frame of this.frames.slice(this.drawn, count)) {
      cells.length = frame.start;
      frame.texts.forEach((text, index) => cells.push({ text, confidence: frame.confidence[index] }));
      for (const at of frame.revised) this.marks.revised.add(at);
      for (const at of frame.remasked) this.marks.reopened.add(at);
      for (const at of frame.accepted) this.marks.accepted.add(at);
    }
    return cells;
  }

  drawCell({ text, confidence }, at) {
    const node = element("span", text === null ? "mask" : "token", text ?? "░");
    for (const [mark, positions] of Object.entries(this.marks)) node.classList.toggle(mark, positions.has(at));
    if (confidence !== null) {
      node.style.setProperty("--doubt", 1 - confidence);
      node.title = `confidence ${confidence}`;
    }
    return node;
  }

  drawTail() {
    const frame = this.frames[this.drawn - 1];
    const ending = frame && ((this.drawn === this.frames.length && this.interruption) || frame.ending);
    this.tail.dataset.ending = ending ? ENDINGS[ending][0] : "";
    this.tail.dataset.rejected = frame && !ending ? frame.rejected.text.replaceAll("\n", "↵") : "";
  }
}

function newsOf({ rollback, remasked, revised, accepted, rejected }) {
  const news = [
    rollback && "rolled back",
    remasked.length && `${counted(remasked.length, "token")} masked again`,
    revised.length && `${counted(revised.length, "token")} revised`,
    (accepted.length || rejected.tokens) &&
      `${counted(accepted.length, "drafted token")} accepted, ${rejected.tokens} rejected`,
  ].filter(Boolean);
  return news.length ? `: ${news.join(", ")}` : "";
}
