// The whole state of the page is in its address, so every view can be linked to.

export function currentRoute() {
  const [path, search = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  return { page: path, ...Object.fromEntries(new URLSearchParams(search)) };
}

export function href({ page = "", ...params }) {
  const search = new URLSearchParams(Object.entries(params).filter(([, value]) => value));
  return `#/${page}${search.size ? `?${search}` : ""}`;
}

/** The present address with some filters changed, back on the first page of results. */
export const withParams = (changes) => href({ ...currentRoute(), offset: null, ...changes });
