// Asks for a grant.

import { fill, h } from "./dom.js";
import { field, heading, notice } from "./parts.js";

/** `problem` is why the last token was refused, if there was one. */
export function signInPage(problem, onToken) {
  const news = h("div.news", problem && notice("bad", "That grant is not accepted", problem));
  // With no name, the token could not reach a URL even if the form were submitted.
  const input = h("input.mono", {
    type: "password",
    required: true,
    autocomplete: "off",
    "data-focus": true,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    // A terminal wraps a long token, and a copied header has the scheme in front.
    const token = input.value.replace(/^\s*bearer\s/i, "").replace(/[\s"']/g, "");
    if (/^[\w-]+\.[\w-]+\.[\w-]+$/.test(token)) onToken(token);
    else
      fill(news, notice("bad", "That is not a token", "A token is three parts, joined by dots."));
  };
  return h(
    "form.card.pad.stack.sign-in",
    { onsubmit },
    heading("Sign in"),
    h(
      "p.muted",
      "This service needs a grant. Paste a token from your identity provider, or make one:",
    ),
    h("pre", "toolcell token --subject NAME --ttl 1h \\\n  --scope approve --scope audit"),
    news,
    field("Token", input),
    h("button.primary", "Sign in"),
    h("p.muted", "The token stays in this tab, and goes to this service only."),
  );
}
