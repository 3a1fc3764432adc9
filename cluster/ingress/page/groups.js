// Groups, ranks and incidents, from /cluster.

import { byId, count, element, fill } from "./dom.js";

const TONES = { ready: "good", unhealthy: "bad", lost: "bad" };

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${count(bytes / 2 ** 20)} MiB`;
}

function rankTable(ranks) {
  const row = (tag, className, cells) => element("tr", "", ...cells.map((text) => element(tag, className, text)));
  const label = (rank) => (ranks.at(-1).stage ? `${rank.rank} (stage ${rank.stage})` : rank.rank);
  const cells = (rank) => [
    label(rank),
    rank.node,
    rank.device ?? "loading",
    rank.pid,
    rank.weight_bytes === null ? "–" : size(rank.weight_bytes),
    rank.table_digest,
  ];
  const head = row("th", "quiet", ["Rank", "Node", "Device", "Process", "Weights", "Table digest"]);
  return element("div", "scroll", element("table", "", head, ...ranks.map((rank) => row("td", "mono", cells(rank)))));
}

function groupCard(group) {
  const facts = {
    Running: group.running,
    Waiting: group.waiting,
    Steps: group.steps,
    Preemptions: group.preemptions,
    Epoch: group.epoch,
    Recoveries: group.recoveries,
    Spares: group.spares,
  };
  const fact = ([name, number]) => element("div", "", element("dt", "quiet", name), element("dd", "", count(number)));
  const used = element("div");
  used.style.width = `${(100 * group.kv_blocks_in_use) / Math.max(1, group.kv_blocks_total)}%`;
  const ranks = group.ranks.length === 1 ? "1 rank" : `${group.ranks.length} ranks over ${group.collective}`;
  const failure = ({ operation, reason }) =>
    element("p", "", element("span", "pill warn", operation), ` failed its check, so the group is slow: ${reason}`);
  return element(
    "article",
    "card",
    element(
      "div",
      "heading",
      element("h2", "", `Group ${group.id}${group.model ? `, of ${group.model}` : ""}`),
      element("span", `pill ${TONES[group.state] ?? "warn"}`, group.state),
      element("span", "quiet", group.ranks.length ? `${ranks}, ${group.backend} back end` : "no ranks yet"),
    ),
    ...group.failed_kernels.map(failure),
    element("dl", "", ...Object.entries(facts).map(fact)),
    element(
      "div",
      "usage quiet",
      element("div", "bar", used),
      `${count(group.kv_blocks_in_use)} of ${count(group.kv_blocks_total)} KV blocks`,
    ),
    rankTable(group.ranks),
  );
}

function incidentRow(incident, place) {
  const detail = element("p", "quiet", `${place}epoch ${incident.epoch}: ${incident.action}`);
  const story = element("div", "", element("p", "", incident.cause), detail);
  return element("li", "", element("span", "pill warn", incident.kind), story);
}

export function showGroups({ groups, ingress }) {
  const sorted = [...groups].sort((one, other) => one.id.localeCompare(other.id));
  fill(byId("groups"), groups.length ? sorted.map(groupCard) : [element("p", "card quiet", "No group has started.")]);
  const latestFirst = (incidents, place) => incidents.map((incident) => incidentRow(incident, place)).reverse();
  const rows = [
    ...latestFirst(ingress.incidents, ""),
    ...sorted.flatMap((group) => latestFirst(group.incidents, `group ${group.id}, `)),
  ];
  fill(byId("incidents"), rows.length ? rows : [element("li", "quiet", "None so far.")]);
}

// Returns a few words, and their tone.
export function summarize({ groups, ingress }) {
  const ready = groups.filter((group) => group.state === "ready").length;
  if (ingress.draining) return ["shutting down", "warn"];
  if (ready) return ready === groups.length ? ["serving", "good"] : [`${ready} of ${groups.length} groups ready`, "warn"];
  const coming = groups.find((group) => ["recovering", "loading"].includes(group.state));
  return coming ? [coming.state, "warn"] : ["no group is ready", "bad"];
}
