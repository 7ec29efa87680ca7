// Makes a client key, and shows its secret once.

import { makeKey } from "./api.js";
import { byId, onSubmit } from "./dom.js";
import { notify, notifyError } from "./notice.js";

export function setUpKeyForm(refresh) {
  const form = byId("key-form");
  const submit = form.querySelector("button");
  onSubmit(form, async () => {
    submit.disabled = true;
    try {
      const made = await makeKey(entryOf(form));
      form.reset();
      showSecret(made.name, made.key);
      notify(`${made.name} is added. ${made.partial ?? ""}`, made.partial ? "warn" : "info");
    } catch (error) {
      notifyError(error);
    }
    submit.disabled = false;
    await refresh();
    byId("made-key").scrollIntoView({ block: "nearest" });
  });
  form.parentNode.addEventListener("toggle", ({ target }) => target.open && form.elements.name.focus());
  byId("forget-secret").addEventListener("click", () => showSecret("", ""));
}

// A field that was left empty sets nothing.
function entryOf(form) {
  const fields = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  const entry = Object.fromEntries(fields.filter(([, value]) => value));
  if (entry.models) entry.models = entry.models.split(",").map((model) => model.trim());
  return entry;
}

function showSecret(name, secret) {
  byId("made-key").hidden = !secret;
  byId("made-name").textContent = name;
  byId("secret").textContent = secret;
  if (secret) getSelection().selectAllChildren(byId("secret"));
}
