// Every question is in the page already. This only chooses which of them are laid out.
const [form, show, right, wrong, search, count, previous, next, heading] = [
  "filter", "show", "right", "wrong", "search", "count", "previous", "next", "items",
].map((id) => document.getElementById(id));
const items = [...document.querySelectorAll(".item")];
const pageSize = Number(form.dataset.shown);
const texts = new Map();
let matching = items;
let first = 0;

// An item's verdicts are one digit for each setting: 1 for right, and 0 for wrong.
const KINDS = {
  all: () => true,
  wrong: ({ verdicts }) => verdicts.includes("0"),
  disputed: ({ verdicts }) => verdicts.includes("0") && verdicts.includes("1"),
  cut: ({ cut }) => cut !== undefined,
};

function textOf(item) {
  if (!texts.has(item)) {
    const parts = [...item.querySelectorAll("h3, .text, .value")];
    texts.set(item, parts.map((part) => part.textContent).join("\n").toLowerCase());
  }
  return texts.get(item);
}

function matches(item) {
  const { verdicts } = item.dataset;
  return (
    KINDS[show.value](item.dataset) &&
    (!right.value || verdicts[right.value - 1] === "1") &&
    (!wrong.value || verdicts[wrong.value - 1] === "0") &&
    (!search.value || textOf(item).includes(search.value.toLowerCase()))
  );
}

function filter() {
  for (const item of items) item.hidden = !matches(item);
  matching = items.filter((item) => !item.hidden);
  // Two settings that are being compared stand side by side, without the others.
  const pair = right.value && wrong.value ? [right.value, wrong.value] : null;
  for (const answer of matching.flatMap((item) => [...item.querySelectorAll(".answer")])) {
    answer.hidden = pair && !answer.dataset.settings.split(" ").some((number) => pair.includes(number));
  }
  turnTo(0);
}

function turnTo(start) {
  first = start;
  const end = Math.min(first + pageSize, matching.length);
  matching.forEach((item, index) => item.classList.toggle("later", index < first || index >= end));
  const paged = matching.length > pageSize;
  const paging = document.createElement("span");
  paging.className = "paging";
  paging.textContent = paged ? ` Showing ${first + 1} to ${end}.` : "";
  count.replaceChildren(`${matching.length} of ${items.length} question${items.length === 1 ? "" : "s"}.`, paging);
  next.parentElement.hidden = !paged;
  previous.disabled = first === 0;
  next.disabled = end === matching.length;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
for (const [button, step] of [[previous, -pageSize], [next, pageSize]]) {
  button.addEventListener("click", () => {
    turnTo(first + step);
    heading.focus();
  });
}
for (const link of document.querySelectorAll("a[data-right]")) {
  link.addEventListener("click", () => {
    form.reset();
    right.value = link.dataset.right;
    wrong.value = link.dataset.wrong;
    filter();
  });
}
turnTo(0);
