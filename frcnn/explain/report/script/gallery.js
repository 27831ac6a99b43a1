// A grid of crops that grows on request.

const CROPS_AT_ONCE = 24;

class Gallery {
  /** `name` starts the ids of the gallery's elements. `toSubject` turns a row into what drawing.js draws. */
  constructor(name, toSubject) {
    this.toSubject = toSubject;
    this.crops = byId(`${name}-crops`);
    this.status = byId(`${name}-shown`);
    this.moreButton = byId(`${name}-more`);
    this.moreButton.addEventListener("click", () => this.showMore());
  }

  /** Replace the crops with those of the rows. Rows whose image is not in the page are only counted. */
  show(rows) {
    this.rows = rows.filter((row) => row.image >= 0);
    this.withoutImage = total(rows) - this.rows.length;
    this.crops.replaceChildren();
    this.showMore();
  }

  subjectAt(position) {
    return this.toSubject(this.rows[position]);
  }

  showMore() {
    const start = this.crops.children.length;
    const end = Math.min(start + CROPS_AT_ONCE, this.rows.length);
    for (let position = start; position < end; position++) this.addCard(position);
    this.moreButton.hidden = end === this.rows.length;
    this.status.textContent = `Showing ${end} of ${counted(this.rows.length, "crop")}.`;
    if (this.withoutImage) {
      this.status.textContent += ` To stay small, this page leaves out ${counted(this.withoutImage, "more crop")}.`;
    }
  }

  addCard(position) {
    const subject = this.subjectAt(position);
    const card = addElement(this.crops, "div", { className: "card" });
    const button = addElement(card, "button", { className: "crop", title: subject.image.name });
    button.addEventListener("click", () => viewer.open(this, position));
    drawCrop(button, subject);
    if (subject.suspect) addMarkButtons(card, subject.suspect);
    writeCaption(addElement(card, "p", { className: "caption" }), subject);
  }
}
