// This module sends files by the protocol of `blockport push`: it announces their hashes, and sends what is missing.

const LANES = 3;
const PATIENCE_MS = 120_000;
const PAUSE_MS = 2000;
// The proxy has no server behind it, the server is busy, or another client has just finished the same file.
const PASSING = [0, 408, 409, 429, 502, 503, 504];

const digests = new WeakMap();

class Refusal extends Error {
  constructor(status, detail) {
    const fallback = status ? `The server answered with status ${status}.` : "The connection broke.";
    super(detail ?? `${fallback} Choose Upload to go on from there.`);
    this.status = status;
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

// This uses XMLHttpRequest, since fetch cannot report an upload's progress.
export function call(method, url, body, { signal, onprogress } = {}) {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    // A slow answer that turns into an error ends with the problem and a cut connection.
    let text = "";
    request.onprogress = request.onload = () => (text = request.responseText);
    request.upload.onprogress = onprogress;
    request.onloadend = () => {
      signal?.removeEventListener("abort", abort);
      const answer = parse(text);
      if (request.status >= 200 && request.status < 300) resolve(answer);
      else reject(new Refusal(answer?.status ?? request.status, answer?.detail));
    };
    signal?.addEventListener("abort", abort);
    request.open(method, url);
    if (!body || body instanceof Blob) return request.send(body);
    request.setRequestHeader("Content-Type", "application/json");
    request.send(JSON.stringify(body));
  });
}

// A few items are worked on at a time. The first failure stops the others.
async function inLanes(items, signal, work) {
  const failure = new AbortController();
  const either = AbortSignal.any([signal, failure.signal]);
  const waiting = [...items].reverse();
  async function lane() {
    while (waiting.length && !either.aborted) await work(waiting.pop(), either).catch((error) => failure.abort(error));
  }
  await Promise.all(Array.from({ length: LANES }, lane));
  either.throwIfAborted();
}

export async function hash(files, workerUrl, signal, report) {
  const total = files.reduce((sum, file) => sum + file.size, 0);
  const unknown = files.filter((file) => !digests.has(file));
  const [idle, all] = [[], []];
  let done = total - unknown.reduce((sum, file) => sum + file.size, 0);

  const measure = (file, stop) =>
    new Promise((resolve, reject) => {
      const worker = idle.pop() ?? all[all.push(new Worker(workerUrl)) - 1];
      const fail = (why) => reject(new Error(`The browser could not read ${file.name}: ${why} Choose it again.`));
      let read = 0;
      stop.addEventListener("abort", () => reject(stop.reason));
      worker.onerror = () => fail("The script that reads it did not load.");
      worker.onmessage = ({ data }) => {
        if (data.error) return fail(data.error);
        report((done += data.read - read), total);
        read = data.read;
        if (!data.digest) return;
        digests.set(file, data.digest);
        idle.push(worker);
        resolve();
      };
      worker.postMessage(file);
    });

  report(done, total);
  await inLanes(unknown, signal, measure).finally(() => all.forEach((worker) => worker.terminate()));
  return files.map((file) => digests.get(file));
}

// The files must have been hashed. After a break this asks again what is missing, for as long as more bytes arrive.
export async function send(model, files, signal, report) {
  const byDigest = new Map(files.map((file) => [digests.get(file), file]));
  const announced = [...byDigest].map(([sha256, { size }]) => ({ sha256, size }));
  const total = announced.reduce((sum, { size }) => sum + size, 0);
  let [done, most, deadline] = [0, 0, Date.now() + PATIENCE_MS];

  async function sendPart({ sha256, offset, size, url }, stop) {
    let sent = 0;
    function onprogress({ loaded }) {
      report("sending", (done += loaded - sent), total);
      sent = loaded;
    }
    await call("PUT", url, byDigest.get(sha256).slice(offset, offset + size), { signal: stop, onprogress });
    if (done > most) [most, deadline] = [done, Date.now() + PATIENCE_MS];
  }

  async function attempt() {
    const { missing } = await call("POST", `/v1/models/${model}/uploads`, { files: announced }, { signal });
    const parts = missing.flatMap(({ sha256, parts }) => parts.map((part) => ({ sha256, ...part })));
    report("sending", (done = total - parts.reduce((sum, { size }) => sum + size, 0)), total);
    await inLanes(parts, signal, sendPart);
    report("joining");
    await inLanes(missing, signal, (file, stop) => call("POST", `${file.complete_url}&heartbeat=true`, null, { signal: stop }));
  }

  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (signal.aborted || !PASSING.includes(error.status) || Date.now() > deadline) throw error;
      // A file that has changed on the disk fails like a broken connection.
      for (const file of files) await file.slice(0, 1).arrayBuffer();
      report("waiting", done, total);
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }
}
