// Calls the admin API. The admin key is kept for this tab only.

const TIMEOUT_MS = 5000;

// An error that the proxy answered with has a `status`. One without it means that there was no answer.
async function ask(method, path, query = {}, sent = undefined) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, {
    method,
    body: JSON.stringify(sent),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error.message), { status: reply.status, code: body.error.code });
  return body;
}

export const getState = (allWaiting) => ask("GET", "dashboard/state", { all_waiting: allWaiting });

export const getDecision = (id, ref = "") => ask("GET", "api/decisions/", { id, ref });

export const getUsage = (since) => ask("GET", "api/usage", { since });

export const drainOrRestore = (action, query) => ask("POST", `api/${action}`, query);

export const makeKey = (entry) => ask("POST", "api/keys", {}, entry);

export const revokeKey = (name) => ask("DELETE", "api/keys", { name });

export const hasKey = () => Boolean(sessionStorage.getItem("key"));

export const setKey = (key) => sessionStorage.setItem("key", key);
