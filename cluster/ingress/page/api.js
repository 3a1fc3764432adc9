// Calls to the server, with the key if there is one.

const KEY = "lockstep.key";
const TIMEOUT_MS = 5000;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

async function call(path, options) {
  const headers = { "content-type": "application/json" };
  // A header holds bytes, and the server compares those of UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY) ?? "");
  if (hasKey()) headers.authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

export async function* events(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new ApiError(data.error.message);
      yield data;
    }
  }
  throw new ApiError("The connection closed before the reply ended.");
}
