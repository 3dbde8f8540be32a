const element = (id) => document.getElementById(id);
const form = element("upload");
const LITTER = /(^|\/)\.(git|cache)\//;
const ARCHIVE = /\.(zip|tar|tgz|tar\.\w+)$/i;

let chosen = [];
let suggestion = "";
let request = null;

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

function refuse(message) {
  const pieces = message.split("`").map((text, index) =>
    index % 2 ? Object.assign(document.createElement("code"), { textContent: text }) : text,
  );
  element("refusal").replaceChildren(...pieces);
  element("refusal").hidden = !message;
}

function choose(files) {
  chosen = files.filter(({ path }) => !LITTER.test(path));
  element("chosen").textContent = "";
  refuse(chosen.length ? "" : "There are no files in that. Choose a checkpoint's folder or archive.");
  if (!chosen.length) return;
  const [first, ...rest] = chosen[0].path.split("/");
  const named = rest.length || ARCHIVE.test(first);
  const total = chosen.reduce((sum, { file }) => sum + file.size, 0);
  const count = `${chosen.length} ${chosen.length === 1 ? "file" : "files"}, ${size(total)}`;
  element("chosen").textContent = named ? `${first}: ${count}` : count;
  if (named && form.elements.model.value === suggestion) {
    const name = first.replace(ARCHIVE, "").replace(/\W{2,}|[^\w.]/g, "-").slice(0, 96).replace(/^\W|\W$/g, "");
    form.elements.model.value = suggestion = `${form.dataset.owner}/${name || "model"}`;
  }
}

async function filesIn(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ file, path: entry.fullPath.slice(1) }];
  }
  if (LITTER.test(`${entry.name}/`)) return [];
  const reader = entry.createReader();
  const found = [];
  // A folder is listed in batches, of which the last is empty.
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return found.flat();
    found.push(...(await Promise.all(batch.map(filesIn))));
  }
}

async function takeDrop(event) {
  event.preventDefault();
  element("drop").classList.remove("over");
  if (request) return;
  const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
  const reading = items.map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry ? filesIn(entry) : [{ file, path: file.name }];
  });
  try {
    choose((await Promise.all(reading)).flat());
  } catch (error) {
    refuse(`The browser could not read that: ${error.message} Choose it again.`);
  }
}

function showSending(sending) {
  element("sending").hidden = element("stop").hidden = !sending;
  element("send").disabled = sending;
}

function showProgress({ loaded, total }) {
  const [label, bar] = element("sending").children;
  label.textContent = loaded < total ? `Sent ${size(loaded)} of ${size(total)}` : "Checking the files";
  if (loaded < total) Object.assign(bar, { max: total, value: loaded });
  else bar.removeAttribute("value");
}

function send(event) {
  event.preventDefault();
  const model = form.elements.model.value;
  const owners = form.dataset.owners.split(" ").filter(Boolean);
  if (!chosen.length) return refuse("Choose a folder or an archive first.");
  // A browser shows the server's refusal only after it has sent everything.
  if (owners.length && !owners.includes(model.split("/")[0].toLowerCase())) {
    return refuse(`This token can write only to: ${owners.join(", ")}. Change the model's owner.`);
  }
  const body = new FormData();
  body.append("model", model);
  body.append("code_date", form.elements.code_date.value);
  for (const { file, path } of chosen) body.append("files", file, path);

  // fetch cannot report an upload's progress.
  const sent = (request = new XMLHttpRequest());
  sent.open("POST", form.action);
  sent.responseType = "json";
  sent.upload.onprogress = showProgress;
  sent.onloadend = () => {
    request = null;
    if (sent.status === 200) location.assign(sent.responseURL);
    else if (sent.status) refuse(sent.response?.detail ?? `The server answered with status ${sent.status}. Try again.`);
    showSending(false);
  };
  sent.onerror = () => refuse("The connection broke. Try again, or use `blockport push`, which resumes.");
  refuse("");
  showSending(true);
  sent.send(body);
}

if (form) {
  for (const input of form.querySelectorAll("[type=file]")) {
    input.addEventListener("change", () => {
      choose([...input.files].map((file) => ({ file, path: file.webkitRelativePath || file.name })));
      input.value = "";
    });
  }
  // The whole page takes a drop, since one that just missed would make the browser open the file.
  addEventListener("dragover", (event) => {
    event.preventDefault();
    element("drop").classList.add("over");
  });
  addEventListener("dragleave", () => element("drop").classList.remove("over"));
  addEventListener("drop", takeDrop);
  addEventListener("beforeunload", (event) => request && event.preventDefault());
  element("stop").addEventListener("click", () => request?.abort());
  form.addEventListener("submit", send);
}
