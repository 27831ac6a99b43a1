// Helpers that run inside the report. A loop here is far quicker than one call to the browser for each step.
// They use only what a user can see and press, and nothing of the report's own script.

window.inPage = {
  all: (selector) => [...document.querySelectorAll(selector)],

  /** Return the whole numbers in the text of the elements that match each selector. */
  numbers: (selectors) =>
    selectors.map((selector) => inPage.all(selector).flatMap((each) => each.textContent.match(/\d+/g) ?? []).map(Number)),

  /** Press "Show more" until it hides, and return the gallery's captions and the counts above it. */
  gallery(name) {
    const more = document.getElementById(`${name}-more`);
    while (!more.hidden) more.click();
    const captions = inPage.all(`#${name}-crops .caption`).map((each) => each.textContent);
    const [counts, byKind] = inPage.numbers([`#${name}-count`, "#kind-counts b"]);
    return { captions, counts, byKind };
  },

  /** Choose each option of a menu, ending on "all", and return the gallery for each option's value. */
  eachOption([selector, name]) {
    const menu = document.querySelector(selector);
    return [...menu.options].reverse().map(({ value }) => {
      menu.value = value;
      menu.dispatchEvent(new Event("input", { bubbles: true }));
      return [value, inPage.gallery(name)];
    });
  },

  /** Press each link that shows a count, and return that count with the gallery of errors. */
  eachLink: () =>
    inPage.all("a[data-kind]:not([hidden])").filter((link) => /^\d+$/.test(link.textContent)).map((link) => {
      link.click();
      return [Number(link.textContent), inPage.gallery("errors")];
    }),
};
