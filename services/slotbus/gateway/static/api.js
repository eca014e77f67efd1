const TIMEOUT_MS = 8000;
const TOKEN = "slotbus-token";

export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

/** An ApiError is the gateway's own answer. Any other error means that it was not reached. */
export async function get(path, query = {}, timeoutMs = TIMEOUT_MS) {
  const url = new URL(path, new URL("api/v1/", document.baseURI));
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat())
      if (value || value === 0) url.searchParams.append(name, value);
  }
  const headers = hasToken() ? { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const response = await fetch(url, { headers, signal: AbortSignal.timeout(timeoutMs) });
  const body = await response.json();
  if (!response.ok) throw new ApiError(response.status, body.detail);
  return body;
}

/** Null if there is no such thing. */
export async function find(kind, name) {
  try {
    return await get(`${kind}/${encodeURIComponent(name)}`);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}
