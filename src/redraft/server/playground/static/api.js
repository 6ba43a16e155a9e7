// Talks to the server. Whatever goes wrong becomes a Failure that says what happened and what to do.
"use strict";

class Failure extends Error {
  constructor(message, needsKey = false) {
    super(message);
    this.needsKey = needsKey;
  }
}

const RETRY = "Check that redraft serve is still running, then press Decode.";

function strangeReply(response) {
  return new Failure(`Something other than Redraft, such as a proxy, answered with status ${response.status}. ${RETRY}`);
}

// The server's own message, in the words of this page.
function failureFrom({ message, code, type }) {
  if (code === "queue_full") return new Failure("The server is busy. Wait a moment, then press Decode.");
  if (code === "body_too_large") return new Failure("The prompt is too large to send. Shorten the prompt.");
  const reworded = message.replace("max_tokens=", "Max tokens of ").replaceAll("max_tokens", "Max tokens").replaceAll("json_schema", "the JSON schema");
  const opening = type === "server_error" ? "The server failed" : "The server refused this";
  return new Failure(`${opening}: ${reworded}`);
}

async function call(path, key, options = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw new Failure("That API key holds characters that cannot be sent. Check it.", true);
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Failure(`The server cannot be reached. ${RETRY}`);
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message !== "string") throw strangeReply(response);
  if (error.code !== "invalid_api_key") throw failureFrom(error);
  const problem = key ? "That API key was refused." : "This server needs an API key.";
  throw new Failure(`${problem} Enter the one that it was started with.`, true);
}

async function fetchOffers(key, signal) {
  const response = await call("playground.json", key, { signal });
  const offers = await response.json().catch(() => null);
  if (!offers?.decoders) throw strangeReply(response);
  return offers;
}

// Gives the chunks of a streamed answer, and fails unless they all arrive.
async function* streamChunks(path, key, body, signal) {
  const response = await call(path, key, { method: "POST", body: JSON.stringify(body), signal });
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) throw strangeReply(response);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure(`The connection was lost before the answer ended. ${RETRY}`);
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw failureFrom(chunk.error);
      yield chunk;
    }
  }
}
