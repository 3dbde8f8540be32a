function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = new Date(time.dateTime).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
  }
}
localize(document);

// The second half of a double click would send a form again, or hit the button that has taken this one's place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

for (const button of document.querySelectorAll("[data-back]")) {
  button.hidden = history.length < 2;
  button.addEventListener("click", () => history.back());
}

for (const button of document.querySelectorAll("[data-copy]")) {
  const code = button.closest("figure").querySelector("code");
  button.hidden = false;
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Over plain HTTP there is no clipboard API.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

const capitalize = (text) => text[0].toUpperCase() + text.slice(1);

function showJob(job) {
  const badge = document.querySelector("#status .badge");
  if (!badge.classList.contains(job.status)) {
    badge.className = `badge ${job.status}`;
    badge.textContent = capitalize(job.status);
  }
  const { stage, done, total } = job.progress ?? {};
  const bar = document.querySelector("progress");
  let text = stage ?? job.waiting_for ?? (job.status === "running" ? "starting" : "waiting in the queue");
  if (total) {
    Object.assign(bar, { max: total, value: done });
    text += `, ${Math.floor((100 * done) / total)}%`;
  } else {
    bar.removeAttribute("value");
  }
  document.querySelector("#stage").textContent = capitalize(text);
}

function follow({ events: url, page }) {
  let events;
  let leaving = false;
  // A reload would abort the navigation that Cancel or a link has begun.
  addEventListener("beforeunload", () => (leaving = true));
  addEventListener("pageshow", () => (leaving = false));
  const reload = () => leaving || location.replace(page);

  // A browser allows a host six connections, which tabs in the background must not use up.
  function connect() {
    events?.close();
    if (document.hidden) return;
    const source = (events = new EventSource(url));
    source.onmessage = ({ data }) => {
      const job = JSON.parse(data);
      if (!job.finished_at) return showJob(job);
      source.close();
      reload();
    };
    source.onerror = () => {
      document.querySelector("#stage").textContent = "Reconnecting to the server";
      // The browser retries a broken connection by itself, but not a refusal, which the page will explain.
      if (source.readyState === EventSource.CLOSED) setTimeout(reload, 3000);
    };
  }
  document.addEventListener("visibilitychange", connect);
  connect();
}

const live = document.querySelector("[data-events]");
if (live) follow(live.dataset);

// This changes only what differs, so that the focus, a selection and a click in progress survive.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) return old.replaceWith(fresh);
  const wanted = [...fresh.childNodes];
  for (const child of [...old.children]) if (child.id && !wanted.some(({ id }) => id === child.id)) child.remove();
  wanted.forEach((node, index) => {
    const rest = [...old.childNodes].slice(index);
    const twin = node.id ? rest.find(({ id }) => id === node.id) : rest[0]?.id ? null : rest[0];
    if (!twin) return old.insertBefore(node, rest[0] ?? null);
    rest.slice(0, rest.indexOf(twin)).forEach((skipped) => skipped.remove());
    update(twin, node);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

async function keepFresh(region) {
  const stale = Object.assign(document.createElement("p"), { className: "notice warning", hidden: true });
  stale.textContent = "This list is out of date, since the server does not answer or your sign-in has ended.";
  region.before(stale);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 2000));
    if (document.hidden) continue;
    const response = await fetch(region.dataset.url).catch(() => null);
    const html = response?.ok && (await response.text().catch(() => null));
    stale.hidden = Boolean(html);
    const fresh = html && new DOMParser().parseFromString(html, "text/html").getElementById(region.id);
    if (!fresh) continue;
    fresh.dataset.url = region.dataset.url;
    localize(fresh);
    update(region, fresh);
  }
}

const list = document.querySelector("#live");
if (list) keepFresh(list);
