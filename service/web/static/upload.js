const element = (id) => document.getElementById(id);
const form = element("upload");
const LITTER = /(^|\/)\.(git|cache)\//;
const ARCHIVE = /\.(zip|tar|tgz|tar\.\w+)$/i;
const STEP = /^(?:(?:checkpoint|step|iter)[-_])?(\d+)$/;
const WEIGHTS = /\.(safetensors|bin|pt|pth|distcp)$/;

// The form does not wait for this module, since a file may be dropped at any moment.
const transfer = form && import(form.dataset.transfer);

let checkpoints = [];
let suggestion = "";
let stopper = null;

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

const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);
const stepOf = (folder) => folder.split("/").at(-2)?.match(STEP)?.[1];

function inside(folder, files) {
  const found = files.filter(({ path }) => path.startsWith(folder));
  return found.map(({ file, path }) => ({ file, path: path.slice(folder.length) }));
}

// Fast-LLM's trainer writes an `ok` file last.
function checkpointIn(folder, all) {
  const files = inside(folder, all);
  const signs = ["ok", "blockport_report.json", ...(folder.includes("export/") ? [] : ["config.json"])];
  const fromTrainer = /(^|\/)(checkpoints?|export|export\/[^/]+)\/\d+\/$/.test(folder);
  return { folder, files, unfinished: fromTrainer && !files.some(({ path }) => signs.includes(path)) };
}

// A run's folder holds a checkpoint for each step. The one that a person most likely means comes first.
function findCheckpoints(files) {
  let root = folderOf(files[0].path);
  while (!files.every(({ path }) => path.startsWith(root))) root = folderOf(root.slice(0, -1));
  const configs = form.dataset.configs.split(" ");
  const holders = new Set();
  for (const { path } of files) {
    const folder = folderOf(path);
    const step = [folder, folderOf(folder.slice(0, -1))].find((each) => each.startsWith(root) && stepOf(each));
    if (configs.includes(path.slice(folder.length))) holders.add(folder);
    else if (WEIGHTS.test(path) && (step || folder === root)) holders.add(step ?? root);
  }
  const others = [...holders].filter((folder) => folder !== root && (stepOf(folder) || !holders.has(root)));
  const found = others.sort().map((folder) => checkpointIn(folder, files));
  found.sort((a, b) => a.unfinished - b.unfinished || (stepOf(b.folder) ?? -1) - (stepOf(a.folder) ?? -1));
  const whole = checkpointIn(root, files);
  if (!found.length) return [whole];
  const own = checkpointIn(root, files.filter(({ path }) => !others.some((folder) => path.startsWith(folder))));
  const hasWeights = holders.has(root) && own.files.some(({ path }) => WEIGHTS.test(path));
  return [...(hasWeights ? [own] : []), ...found, { ...whole, remark: ", with all that is in it" }];
}

const archiveOf = ({ files }) => (ARCHIVE.test(files[0].path) ? files[0].path : "");

function describe(checkpoint) {
  const { folder, files, unfinished, remark = "" } = checkpoint;
  const total = files.reduce((sum, { file }) => sum + file.size, 0);
  const count = `${files.length} ${files.length === 1 ? "file" : "files"}, ${size(total)}`;
  const name = folder.slice(0, -1) || archiveOf(checkpoint);
  return `${name && `${name}: `}${count}${unfinished ? ", unfinished" : remark}`;
}

// `run/checkpoint/100` becomes `run-100`.
function nameOf(checkpoint) {
  const folders = checkpoint.folder.split("/").slice(0, -1);
  const words = folders.length > 1 ? `${folders[0]}-${folders.at(-1)}` : (folders[0] ?? archiveOf(checkpoint));
  const name = words.replace(ARCHIVE, "").replace(/\W{2,}|[^\w.]/g, "-").slice(0, 96);
  return name.replace(/^\W|\W$|\.git$/g, "") || "model";
}

function choose(all) {
  const files = all.filter(({ path }) => !LITTER.test(path));
  refuse(files.length ? "" : "There are no files in that. Choose a checkpoint's folder or archive.");
  checkpoints = files.length ? findCheckpoints(files) : [];
  element("step").replaceChildren(...checkpoints.map((each) => new Option(describe(each))));
  element("steps").hidden = checkpoints.length < 2;
  showChoice();
}

const chosen = () => checkpoints[element("step").selectedIndex];
const lookUp = async (model) => (await transfer).call("GET", `/models/${model}/availability`);

async function showChoice() {
  element("chosen").textContent = chosen() ? describe(chosen()) : "";
  const field = form.elements.model;
  if (!chosen() || field.value !== suggestion) return;
  const wanted = (field.value = suggestion = `${form.dataset.owner}/${nameOf(chosen())}`);
  askConsent(false);
  // Should this fail, the name is still looked up before anything is sent.
  const answer = await lookUp(wanted).catch(() => null);
  if (answer && field.value === wanted && !stopper) field.value = suggestion = answer.free;
}

function askConsent(needed) {
  element("consent").hidden = !needed;
  form.elements.consent.checked = false;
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
  if (stopper) return;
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

const STAGES = {
  reading: (done, total) => `Reading the files: ${size(done)} of ${size(total)}`,
  sending: (done, total) => `Sent ${size(done)} of ${size(total)}`,
  waiting: (done, total) => `Waiting for the connection, with ${size(done)} of ${size(total)} sent`,
  joining: () => "Checking the files",
  publishing: () => "Publishing the model. This can no longer be stopped.",
};

function showProgress(stage, done, total) {
  const [label, bar] = element("sending").children;
  label.textContent = STAGES[stage](done, total);
  if (total) Object.assign(bar, { max: total, value: done });
  else bar.removeAttribute("value");
  element("sending").hidden = false;
  // Until the last request, stopping is sure to publish nothing.
  element("stop").hidden = stage === "publishing";
}

async function requireConsent(model) {
  const { taken, free } = await lookUp(model);
  if (!taken || form.elements.consent.checked) return;
  askConsent(true);
  throw new Error(`${model} exists already. Choose another name, such as ${free}, or tick the box to add a revision.`);
}

async function upload(model, files, signal) {
  const { call, hash, send } = await transfer;
  await requireConsent(model);
  // A lack of rights should show before a terabyte is read.
  await call("POST", `/v1/models/${model}/uploads`, { files: [] }, { signal });
  const contents = files.map(({ file }) => file);
  const digests = await hash(contents, form.dataset.hasher, signal, (...counts) => showProgress("reading", ...counts));
  await send(model, contents, signal, showProgress);
  // Hours may have passed since the name was free.
  await requireConsent(model);

  signal.throwIfAborted();
  showProgress("publishing");
  const body = {
    files: Object.fromEntries(files.map(({ path }, index) => [path, digests[index]])),
    code_date: form.elements.code_date.value || null,
    message: element("message").value.trim() || null,
  };
  const route = files.length === 1 ? `/models/${model}/unpack` : `/v1/models/${model}/commits`;
  await call("POST", `${route}?heartbeat=true`, body).catch((error) => {
    if (![0, 502, 504].includes(error.status)) throw error;
    throw new Error(`The connection broke while ${model} was being published. If it is not among the models, try again.`);
  });
}

async function submit(event) {
  event.preventDefault();
  if (!chosen()) return refuse("Choose a folder or an archive first.");
  const model = form.elements.model.value;
  const { signal } = (stopper = new AbortController());
  refuse("");
  element("choices").disabled = element("send").disabled = true;
  try {
    await upload(model, chosen().files, signal);
    stopper = null;
    location.assign(`/models/${model}`);
  } catch (error) {
    stopper = null;
    const stopped = "The upload was stopped, and nothing was published. Choose Upload to go on from there.";
    refuse(signal.aborted ? stopped : error.message);
  }
  element("choices").disabled = element("send").disabled = false;
  element("sending").hidden = element("stop").hidden = true;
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
  addEventListener("beforeunload", (event) => stopper && event.preventDefault());
  element("stop").addEventListener("click", () => stopper?.abort());
  element("step").addEventListener("change", showChoice);
  form.elements.model.addEventListener("input", () => askConsent(false));
  form.addEventListener("submit", submit);
  askConsent(false);
  element("message").closest("label").hidden = false;
}
