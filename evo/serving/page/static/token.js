// The form that asks for the server's token, and the browser's memory of it.

import { setText } from "./dom.js";

const STORAGE_KEY = "evo-token";
const form = document.getElementById("sign-in");
const forget = document.getElementById("forget");
let token = null;

try {
  token = localStorage.getItem(STORAGE_KEY);
} catch {
  // The browser forbids storage, so the token will last only as long as the page.
}

export function currentToken() {
  return token;
}

/** Show or hide the form. It may be called again and again while someone is typing. */
export function showSignIn(isLocked) {
  const isAppearing = isLocked && form.hidden;
  form.hidden = !isLocked;
  forget.hidden = !token;
  setText(form, ".problem", isLocked && token ? "The server refused that token. Try again." : "");
  if (isAppearing) form.elements.token.focus();
}

/** Call `listener` whenever a token has been typed. */
export function onNewToken(listener) {
  form.onsubmit = (event) => {
    event.preventDefault();
    // A header holds bytes, which fetch takes as one character each.
    remember(String.fromCharCode(...new TextEncoder().encode(form.elements.token.value.trim())));
    form.reset();
    setText(form, ".problem", "");
    listener();
  };
}

function remember(text) {
  token = text;
  try {
    if (token) localStorage.setItem(STORAGE_KEY, token);
    else localStorage.removeItem(STORAGE_KEY);
  } catch {
    // As above.
  }
}

forget.onclick = () => {
  remember(null);
  location.reload(); // so that nothing that the token fetched is left in the page
};
addEventListener("storage", ({ key }) => key === STORAGE_KEY && location.reload()); // in another tab
