// The server reads no form from someone who is signed out, so the tab keeps each form until it has been taken.
const KEY = "draft";
const controls = (form) => [...form.elements].filter((each) => each.name && !["file", "password"].includes(each.type));
const isChoice = (control) => ["checkbox", "radio"].includes(control.type);
const keyOf = (control) => (isChoice(control) ? `${control.name}=${control.value}` : control.name);

addEventListener("submit", ({ target: form, defaultPrevented }) => {
  const action = form.getAttribute("action");
  if (defaultPrevented || form.getAttribute("method") !== "post" || action === "/sign-in") return;
  sessionStorage.removeItem(KEY);
  if (controls(form).every((each) => each.type === "hidden")) return;
  const values = controls(form).map((each) => [keyOf(each), isChoice(each) ? each.checked : each.value]);
  sessionStorage.setItem(KEY, JSON.stringify({ action, values: Object.fromEntries(values) }));
});

function restore(form, values) {
  for (const control of controls(form)) {
    if (keyOf(control) in values) control[isChoice(control) ? "checked" : "value"] = values[keyOf(control)];
  }
  form.closest("details")?.setAttribute("open", "");
  const notice = Object.assign(document.createElement("p"), { className: "notice warning", role: "alert", tabIndex: -1 });
  notice.textContent = "This was not sent. Check it, and send it again.";
  form.prepend(notice);
  notice.focus();
}

const draft = JSON.parse(sessionStorage.getItem(KEY));
const interruption = document.querySelector("[data-draft-kept]");
if (draft && interruption) {
  interruption.hidden = false;
  sessionStorage.setItem(KEY, JSON.stringify({ ...draft, interrupted: true }));
} else if (draft) {
  const form = [...document.forms].find((each) => each.getAttribute("action") === draft.action);
  if (form && draft.interrupted) restore(form, draft.values);
  if (form || !draft.interrupted) sessionStorage.removeItem(KEY);
}
