// The live figures, from the differences between readings of /stats.

import { byId, count, duration, element, fill } from "./dom.js";

const POINTS = 60;
const RATE_READINGS = 3;
const NONE = ["–", ""];

const readings = [];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const percent = (share) => [(share * 100).toFixed(share > 0 && share < 0.1 ? 1 : 0), "%"];

// What the groups have gained over the last readings. Each step compares a group only with itself, so one that
// comes, goes or misses a reading makes no jump.
function gained(steps, pick) {
  const recent = readings.slice(-steps - 1);
  const gains = recent.slice(1).flatMap(({ groups }, index) =>
    Object.entries(groups).map(([id, now]) => {
      const before = recent[index].groups[id];
      return before ? pick(now) - pick(before) : 0;
    }),
  );
  return sum(gains);
}

const value = (name) => (tally) => tally.values[name]?.[""] ?? 0;
const cell = (name, index) => (tally) => tally.histograms[name]?.at(index) ?? 0;

function rate(name) {
  const seconds = (readings.at(-1).at - readings.slice(-RATE_READINGS - 1)[0].at) / 1000;
  return seconds ? gained(RATE_READINGS, value(name)) / seconds : null;
}

// The mean is exact. Of a quantile, buckets tell only a bound.
function latency(title, name) {
  const bounds = readings.at(-1).bounds[name];
  const counts = (steps) => [...bounds, Infinity].map((_, index) => gained(steps, cell(name, index)));
  const mean = (steps) => (sum(counts(steps)) ? gained(steps, cell(name, -1)) / sum(counts(steps)) : null);
  const all = counts(POINTS);
  let left = 0.95 * sum(all);
  const bound = bounds[all.findIndex((inBucket) => (left -= inBucket) <= 0)];
  const p95 = bound ? `within ${duration(bound).join(" ")}` : `over ${duration(bounds.at(-1)).join(" ")}`;
  const overall = mean(POINTS);
  if (overall === null) return { title, figure: NONE, note: "no requests lately", point: null };
  return { title, figure: duration(overall), note: `mean; 95% ${p95}`, point: mean(RATE_READINGS) };
}

function figures(groups) {
  const total = (field) => sum(groups.map((group) => (group.state === "lost" ? 0 : group[field])));
  const [output, queries] = [rate("generation_tokens"), gained(POINTS, value("prefix_cache_queries"))];
  const usage = total("kv_blocks_in_use") / Math.max(1, total("kv_blocks_total"));
  const hitRate = percent(gained(POINTS, value("prefix_cache_hits")) / queries).join("");
  return [
    {
      title: "Throughput",
      figure: output === null ? NONE : [count(output), "tokens/s"],
      note: `and ${count(rate("prompt_tokens") ?? 0)} prompt tokens/s`,
      point: output,
    },
    latency("Time to first token", "time_to_first_token_seconds"),
    latency("Time between tokens", "inter_token_latency_seconds"),
    {
      title: "Sequences",
      figure: [count(total("running")), "running"],
      note: `${count(total("waiting"))} waiting`,
      point: total("running"),
    },
    {
      title: "KV cache",
      figure: [percent(usage)[0], "% in use"],
      note: queries ? `${hitRate} prefix hit rate` : "no lookups lately",
      point: usage,
    },
  ];
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, text] of Object.entries(attributes)) made.setAttribute(name, text);
  made.append(...children);
  return made;
}

function sparkline(values) {
  const top = Math.max(...values) || 1;
  const xs = values.map((_, index) => POINTS + 1 - values.length + index);
  const known = xs.map((x, index) => [x, values[index]]).filter(([, y]) => y !== null);
  const points = known.map(([x, y]) => `${x},${(97 - (90 * y) / top).toFixed(1)}`).join(" ");
  const area = known.length ? `${known[0][0]},100 ${points} ${known.at(-1)[0]},100` : "";
  const frame = { viewBox: `0 0 ${POINTS} 100`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return shape("svg", frame, shape("polygon", { points: area }), shape("polyline", { points }));
}

export function forgetReadings() {
  readings.length = 0;
}

export function showTiles(stats, groups) {
  if (readings.push({ ...stats, at: performance.now() }) > POINTS + 1) readings.shift();
  const tiles = (readings.at(-1).tiles = figures(groups));
  const draw = ({ title, figure: [number, unit], note }, index) =>
    element(
      "div",
      "card tile",
      element("h2", "", title),
      element("p", "", element("strong", "", number), element("span", "quiet", unit)),
      element("p", "quiet", note),
      sparkline(readings.map((reading) => reading.tiles[index].point)),
    );
  fill(byId("tiles"), tiles.map(draw));
}
