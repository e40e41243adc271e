// The token, the requests, and the page's address, which is "#/path?parameters".

const KEY = "raylite-token";
let token = null;
let clockOffsetMs = 0;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function setToken(value) {
  token = value;
  try {
    localStorage.setItem(KEY, value);
  } catch {
    // Without storage, it lasts as long as this page.
  }
}

/** Takes the token out of the address bar, or else from an earlier visit. */
export function takeToken() {
  if (location.hash.startsWith("#token=")) {
    setToken(new URLSearchParams(location.hash.slice(1)).get("token"));
    history.replaceState(null, "", "#/");
  }
  try {
    token ??= localStorage.getItem(KEY);
  } catch {
    // As above.
  }
}

export async function get(path, parameters = {}) {
  if (!/^[!-~]+$/.test(token ?? "")) throw new ApiError(401, "");
  let response, body;
  try {
    response = await fetch(`api/${path}${queryOf(parameters)}`, {
      headers: { Authorization: `Bearer ${token}` },
      signal: AbortSignal.timeout(60_000),
    });
    body = await response.text();
  } catch {
    throw new ApiError(0, "The dashboard does not answer. Its node or program may have ended, or a tunnel closed.");
  }
  if (!response.headers.get("content-type")?.startsWith("application/json")) {
    throw new ApiError(response.status, `The dashboard answered ${response.status}. The node's daemon.log has more.`);
  }
  const value = JSON.parse(body);
  if (!response.ok) throw new ApiError(response.status, value.error);
  if (value.now_ms) clockOffsetMs = value.now_ms - Date.now();
  return value;
}

/** The time on the cluster, whose clock may differ from the browser's. */
export const now = () => Date.now() + clockOffsetMs;

export function route() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [page, id] = path.split("/");
  return { page, id, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

export const href = (page, id, parameters = {}) =>
  `#/${page}${id ? `/${encodeURIComponent(id)}` : ""}${queryOf(parameters)}`;

/** Changes parameters of the present page, and shows the result. */
export function change(changes) {
  const { page, id, parameters } = route();
  history.replaceState(null, "", href(page, id, { ...parameters, ...changes }));
  dispatchEvent(new Event("refresh"));
}

function queryOf(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}
