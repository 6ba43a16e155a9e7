// The page: its form, the conversation, and one run at a time.
"use strict";

const byId = (id) => document.getElementById(id);
const FIELDS = ["prompt", "limit", "stop-string", "schema"];
const EXAMPLE_SCHEMA = {
  type: "object",
  properties: { answer: { type: "string", maxLength: 60 }, sure: { type: "boolean" } },
  required: ["answer", "sure"],
  additionalProperties: false,
};
const choosers = ["First decoder", "Second decoder"].map(
  (label, index) => new Chooser(byId("choosers"), label, index > 0),
);
const panes = ["First answer", "Second answer"].map((label) => new Pane(byId("panes"), label));
const replyButtons = panes.map((pane) =>
  pane.footer.appendChild(element("button", "reply", "Reply to this answer", { type: "button", hidden: true })),
);
const player = new Player(byId("player"), panes);

let offers = null; // what the server offers for its model
let model = null; // that the form was filled in for
let turns = []; // of the conversation, before the prompt
let shown = null; // the form as it was when the answers on show were asked for
let running = null;

function readForm() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  return { model, turns, decoders: choosers.map((chooser) => chooser.spec), ...fields };
}

function formChanged() {
  const form = JSON.stringify(readForm());
  sessionStorage.setItem("form", form);
  byId("stale").hidden = !shown || form === JSON.stringify(shown);
}

function restoreForm() {
  const form = JSON.parse(sessionStorage.getItem("form"));
  if (!form) return;
  model = form.model;
  for (const id of FIELDS) byId(id).value = form[id] ?? "";
  byId("schema-section").open = Boolean(form.schema);
  choosers.forEach((chooser, index) => chooser.choose(form.decoders[index]));
  setTurns(form.turns);
}

function setTurns(messages) {
  turns = messages;
  byId("conversation").hidden = !turns.length;
  byId("turns").replaceChildren(
    ...turns.flatMap(({ role, content }) => [
      element("dt", "", role === "user" ? "You" : "Model"),
      element("dd", "", content, { dir: "auto" }),
    ]),
  );
  formChanged();
}

// Every run asks again, since the server may have been restarted with another model or key.
async function connect(signal) {
  byId("problem").textContent = "";
  try {
    const latest = await fetchOffers(byId("key").value, signal);
    if (JSON.stringify(latest) !== JSON.stringify(offers)) applyOffers(latest);
    return true;
  } catch (error) {
    if (!signal?.aborted) report(error, byId("problem"));
    return false;
  }
}

function report(error, place) {
  place.textContent = error.message;
  if (!error.needsKey) return;
  byId("key-form").hidden = false;
  byId("key").focus();
}

function applyOffers(latest) {
  offers = latest;
  const otherModel = model !== null && model !== offers.model;
  const untouched = model === null && choosers.every((chooser) => !chooser.spec);
  choosers.forEach((chooser, index) => {
    chooser.offer(offers.decoders);
    if (otherModel || untouched) chooser.choose(offers.compared[index]);
  });
  if (model === null) byId("prompt").value ||= offers.examples[0].prompt;
  byId("model").textContent = model = offers.model;
  byId("note").textContent = offers.note;
  byId("prompt-label").textContent = offers.chat ? "Prompt" : "Prompt to continue";
  byId("examples").replaceChildren(element("span", "", "Examples:"), ...offers.examples.map(exampleButton));
  drawLegend(byId("legend"), { masks: !offers.autoregressive, drafts: offers.drafts });
  setTurns(offers.chat ? turns : []);
}

function exampleButton({ label, prompt }) {
  const button = element("button", "example", label, { type: "button", title: prompt });
  button.onclick = () => {
    byId("prompt").value = prompt;
    setTurns([]);
    run();
  };
  return button;
}

async function run() {
  running?.abort();
  const { signal } = (running = new AbortController());
  byId("stop").disabled = false;
  const isValid = () => byId("prompt").reportValidity() && byId("limit").reportValidity() && checkSchema();
  if ((await connect(signal)) && isValid()) await compare(readForm(), signal);
  if (running.signal !== signal) return;
  player.settle();
  if (document.activeElement === byId("stop")) byId("run").focus({ preventScroll: true });
  byId("stop").disabled = true;
}

function parseSchema(text) {
  if (!text.trim()) return null;
  const schema = JSON.parse(text);
  if (schema?.constructor !== Object) throw new SyntaxError("it must be an object, in braces");
  return schema;
}

function checkSchema() {
  try {
    parseSchema(byId("schema").value);
    return true;
  } catch (error) {
    byId("problem").textContent = `The JSON schema cannot be read (${error.message}). Correct it, or empty its box.`;
    byId("schema-section").open = true;
    byId("schema").focus();
    return false;
  }
}

async function compare(form, signal) {
  shown = form;
  formChanged();
  const decoders = form.decoders.filter((spec, index) => spec || !index);
  const limits = [
    form.limit && `at most ${form.limit} tokens`,
    form["stop-string"] && `stop at “${form["stop-string"]}”`,
    form.schema.trim() && "JSON schema",
  ];
  panes.forEach((pane, index) => {
    pane.begin([decoders[index] || offers.compared[0], ...limits].filter(Boolean).join(" · "));
    pane.section.hidden = index >= decoders.length;
    pane.outcome.textContent = "Waiting for its turn.";
    replyButtons[index].hidden = true;
  });
  byId("asked").textContent = form.prompt;
  byId("verdict").textContent = "";
  byId("results").hidden = false;
  byId("results").scrollIntoView({ block: "nearest" });
  player.follow();

  // One after the other: in one batch they would slow each other, and neither speed would be its own.
  const answers = [];
  for (const [index, decoder] of decoders.entries()) answers.push(await decode(index, decoder, form, signal));
  if (answers.length > 1 && !answers.includes(null)) {
    byId("verdict").textContent = answers[0] === answers[1] ? "Both answers are the same." : "The answers differ.";
  }
}

// Gives the answer, or null if it did not arrive whole.
async function decode(index, decoder, form, signal) {
  const pane = panes[index];
  const messages = [...form.turns, { role: "user", content: form.prompt }];
  const body = {
    ...(offers.chat ? { messages } : { prompt: form.prompt }),
    decoder: decoder || null,
    max_tokens: form.limit ? Number(form.limit) : null,
    stop: form["stop-string"] || null,
    json_schema: parseSchema(form.schema),
    prefix_cache: false, // or the second decoder would get the first one's work on the prompt for free
    stream: true,
    diffusing: true,
    stream_options: { include_usage: true },
  };
  const path = offers.chat ? "v1/chat/completions" : "v1/completions";
  let answer = "";
  try {
    signal.throwIfAborted();
    pane.outcome.textContent = "Decoding…";
    for await (const { usage, choices } of streamChunks(path, byId("key").value, body, signal)) {
      signal.throwIfAborted();
      if (usage) pane.finish(usage);
      for (const choice of choices) {
        pane.frames.push(choice.step);
        answer = choice.text ?? choice.delta.content;
      }
    }
  } catch (error) {
    if (shown !== form) return null; // the pane is a newer run's
    pane.interrupt(signal.aborted ? "stopped" : "failed");
    const advice = form.turns.length && error.message.includes("context") ? ", or start a new conversation" : "";
    error = new Failure(error.message + advice, error.needsKey);
    if (!signal.aborted) report(error, pane.error);
    return null;
  }
  if (offers.chat) offerReply(replyButtons[index], [...messages, { role: "assistant", content: answer }]);
  return answer;
}

function offerReply(button, messages) {
  button.hidden = false;
  button.onclick = () => {
    if (byId("prompt").value === messages.at(-2).content) byId("prompt").value = "";
    setTurns(messages);
    byId("prompt").focus();
  };
}

function onSubmit(form, action) {
  form.onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

onSubmit(byId("form"), run);
onSubmit(byId("key-form"), () => connect());
byId("key").onchange = () => {
  // A button being pressed connects by itself. Connecting now would move it from under the pointer.
  if (!document.querySelector("button:active")) connect();
};
byId("form").oninput = formChanged;
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run();
};
byId("schema-example").onclick = () => {
  byId("schema").value = JSON.stringify(EXAMPLE_SCHEMA, null, 2);
  formChanged();
};
byId("stop").onclick = () => running.abort();
byId("forget").onclick = () => {
  setTurns([]);
  byId("prompt").focus();
};
restoreForm();
connect();
