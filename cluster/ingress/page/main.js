// Reads the server once a second while the tab is in view, and asks for the key when it is refused.

import { get, hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, count } from "./dom.js";
import { showGroups, summarize } from "./groups.js";
import { forgetReadings, showTiles } from "./tiles.js";

const PERIOD_MS = 1000;
const [main, unlock] = [document.querySelector("main"), byId("unlock")];

const next = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function showHealth(words, tone) {
  setText("health", words);
  byId("health").className = `pill ${tone}`;
}

async function refresh() {
  const [models, cluster, stats] = await Promise.all(["v1/models", "cluster", "stats"].map(get));
  const [model] = models.data;
  document.title = `${model.id} · Lockstep`;
  setText("model", model.id);
  setText("context", `context of ${count(model.max_model_len)} tokens`);
  showHealth(...summarize(cluster));
  showGroups(cluster);
  showTiles(stats, cluster.groups);
  [main.hidden, main.className, unlock.hidden] = [false, "", true];
}

async function askForKey() {
  showHealth("locked", "");
  [main.hidden, unlock.hidden] = [true, false];
  if (hasKey()) setText("key-note", "That key was refused.");
  byId("key").focus();
  await next(unlock, "submit");
  setKey(byId("key").value.trim());
  byId("key").value = "";
}

unlock.addEventListener("submit", (event) => event.preventDefault());
startChat();
for (;;) {
  if (document.hidden) {
    await next(document, "visibilitychange");
    forgetReadings();
  }
  try {
    await refresh();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showHealth("unreachable", "bad");
    main.className = "stale";
  }
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
