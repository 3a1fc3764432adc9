// The chat box.

import { events } from "./api.js";
import { byId, duration, element } from "./dom.js";

const [log, prompt, send] = [byId("messages"), byId("prompt"), byId("send")];
let history = [];
let running = null;

// Follows the end of the log, unless the reader has scrolled away from it.
function write(parent, child) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  parent.append(child);
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function ask(content) {
  const [conversation, question] = [history, { role: "user", content }];
  const [reply, note] = [element("p", "assistant"), element("p", "quiet")];
  const body = { messages: [...conversation, question], stream: true, stream_options: { include_usage: true } };
  log.append(element("p", "user", content), reply, note);
  log.scrollTop = log.scrollHeight;
  const started = performance.now();
  let first;
  try {
    for await (const { choices, usage } of events("v1/chat/completions", body, running.signal)) {
      first ??= performance.now();
      if (choices[0]?.delta.content) write(reply, choices[0].delta.content);
      if (!usage) continue;
      const [waited, total] = [first, performance.now()].map((at) => duration((at - started) / 1000).join(" "));
      write(note, `${usage.completion_tokens} tokens in ${total}, the first after ${waited}`);
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    note.classList.toggle("error", !stopped);
    write(note, stopped ? "Stopped." : error.message);
  }
  // Many templates insist that turns alternate, so a question with no answer is left out.
  if (reply.textContent) conversation.push(question, { role: "assistant", content: reply.textContent });
  else reply.remove();
}

export function startChat() {
  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return running.abort();
    const content = prompt.value.trim();
    if (!content) return;
    [running, prompt.value, send.textContent] = [new AbortController(), "", "Stop"];
    await ask(content);
    [running, send.textContent] = [null, "Send"];
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) byId("ask").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    log.replaceChildren();
  });
}
