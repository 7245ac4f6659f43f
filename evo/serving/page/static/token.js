// The form that asks for the server's token, and the browser's memory of it.

import { setText } from "./dom.js";

const STORAGE_KEY = "evo-token";
const form = document.getElementById("sign-in");
let token = null;

try {
  token = localStorage.getItem(STORAGE_KEY);
} catch {
  // The browser forbids storage, so the token will last only as long as the page.
}

export function currentToken() {
  return token;
}

/** Show the form, and resolve once a token has been typed. */
export function askForToken() {
  setText(form, ".problem", token ? "The server refused that token. Try again." : "");
  form.hidden = false;
  form.elements.token.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      remember(form.elements.token.value.trim());
      form.reset();
      form.hidden = true;
      resolve();
    };
  });
}

function remember(text) {
  // A header holds bytes, which fetch takes as one character each.
  token = String.fromCharCode(...new TextEncoder().encode(text));
  try {
    localStorage.setItem(STORAGE_KEY, token);
  } catch {
    // As above.
  }
}
