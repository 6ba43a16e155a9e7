// Measurements that pages.py takes inside the browser. The file is one object.
({
  textAtEachStep(canvas, steps) {
    const slider = document.querySelector("input[type=range]");
    return steps.map((step) => {
      slider.value = step;
      slider.dispatchEvent(new Event("input"));
      return canvas.textContent;
    });
  },

  // WCAG's ratio, for text and for the edges of masks and fields.
  lowestContrast() {
    const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (layers) => {
      for (const colour of layers) {
        paint.fillStyle = colour;
        paint.fillRect(0, 0, 1, 1);
      }
      const [red, green, blue] = [...paint.getImageData(0, 0, 1, 1).data].map((byte) =>
        byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4,
      );
      return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
    };
    const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
    const contrast = (node, colour) => {
      const both = [luminance(behind(node)), luminance([...behind(node), colour])];
      return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
    };
    // The worst case for each mark, whether or not this answer has it.
    const samples = ["", "revised", "reopened", "accepted", "rejected"].map((mark) => {
      const token = Object.assign(document.createElement("span"), { className: `token ${mark}`, textContent: "x" });
      token.style.setProperty("--doubt", 1);
      return document.querySelector(".canvas")?.appendChild(token);
    });
    const visible = [...document.querySelectorAll("body *:not(:disabled)")].filter((node) => node.checkVisibility());
    const hasText = (node) => node.value || [...node.childNodes].some((child) => child.data?.trim());
    const texts = visible.filter((node) => hasText(node) && !node.matches(".mask, [type=range], [type=checkbox]"));
    const boxes = visible.filter((node) => node.matches(".mask, textarea, select"));
    const lowest = {
      text: Math.min(...texts.map((node) => contrast(node, getComputedStyle(node).color))),
      edges: Math.min(...boxes.map((node) => contrast(node.parentElement, getComputedStyle(node).borderTopColor))),
    };
    for (const sample of samples) sample?.remove();
    return lowest;
  },

  leftOfCharacter(node, index) {
    const texts = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
    let text = texts.nextNode();
    for (; index >= text.length; text = texts.nextNode()) index -= text.length;
    const range = new Range();
    range.setStart(text, index);
    range.setEnd(text, index + 1);
    return range.getBoundingClientRect().left;
  },
})
