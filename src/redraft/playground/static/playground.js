"use strict";

const byId = (id) => document.getElementById(id);
const decoderFields = ["First decoder", "Second decoder"].map((label) =>
  Object.assign(element("input", "decoder"), { ariaLabel: label, spellcheck: false, name: "decoder" }),
);
const panes = decoderFields.map((field) => new Pane(byId("panes"), field));
const player = new Player(byId("player"), panes);
let settings = null;
let running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${byId("key").value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (buffer + read.value).split("\n\n");
    buffer = parts.pop();
    for (const part of parts) if (part !== "data: [DONE]") yield JSON.parse(part.slice("data: ".length));
  }
}

async function decode(pane, decoder, prompt, signal) {
  const body = {
    ...(settings.chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    decoder: decoder || null,
    max_tokens: byId("limit").value ? byId("limit").valueAsNumber : null,
    stream: true,
    diffusing: true,
    stream_options: { include_usage: true },
  };
  const path = settings.chat ? "v1/chat/completions" : "v1/completions";
  try {
    for await (const chunk of events(await call(path, { method: "POST", body: JSON.stringify(body), signal }))) {
      if (signal.aborted) return;
      if (chunk.error) throw new Error(chunk.error.message);
      if (chunk.usage) pane.finish(chunk.usage);
      else pane.frames.push(chunk.choices[0].step);
    }
  } catch (error) {
    if (!signal.aborted) pane.fail(error.message);
  }
}

async function run() {
  running?.abort();
  const { signal } = (running = new AbortController());
  const prompt = byId("prompt").value;
  for (const pane of panes) pane.clear();
  player.restart();
  byId("stop").disabled = false;
  // One after the other: in one batch they would slow each other, and neither speed would be its own.
  for (const [index, pane] of panes.entries()) await decode(pane, decoderFields[index].value, prompt, signal);
  if (running.signal === signal) byId("stop").disabled = true;
}

async function connect() {
  try {
    settings = await (await call("playground.json")).json();
  } catch (error) {
    byId("model").textContent = error.message;
    return;
  }
  byId("model").textContent = settings.model;
  byId("prompt").value ||= settings.examples[0];
  byId("run").disabled = false;
  settings.decoders.forEach((decoder, index) => (decoderFields[index].value = decoder));
  byId("examples").replaceChildren(
    ...settings.examples.map((example) => {
      const button = Object.assign(element("button", "example", example), { type: "button", title: example });
      button.onclick = () => {
        byId("prompt").value = example;
        run();
      };
      return button;
    }),
  );
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  run();
};
byId("stop").onclick = () => running.abort();
byId("key").onchange = connect;
for (const field of decoderFields) field.setAttribute("form", "form");
connect();
