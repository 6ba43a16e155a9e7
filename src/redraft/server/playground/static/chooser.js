// Chooses a decoder and its settings. The spec, such as "rdd:factor=2", is the truth; the controls edit it.
"use strict";

function labelled(text, control, meaning = "") {
  const label = element("label", "field");
  label.append(element("span", "", text), control);
  if (meaning) label.append(element("small", "", meaning));
  return label;
}

function parseSpec(spec) {
  const [name, settings = ""] = spec.split(":");
  const pairs = settings.split(",").map((setting) => setting.split("=").map((part) => part.trim()));
  return [name.trim(), new Map(pairs)];
}

// A control for one setting. It reads and writes the value as a spec spells it.
class Control {
  constructor(setting, value = setting.default) {
    this.setting = setting;
    if (setting.kind === "choice") {
      this.node = element("select");
      this.node.append(...setting.choices.map((choice) => new Option(choice)));
    } else {
      this.node = element("input", "", "", { type: setting.kind, step: "any" });
    }
    if (setting.kind === "checkbox") this.node.checked = value.toLowerCase() === "true";
    else this.node.value = value.toLowerCase() === "none" && setting.optional ? "" : value;
  }

  get value() {
    if (this.setting.kind === "checkbox") return String(this.node.checked);
    return this.node.value || (this.setting.optional ? "none" : this.setting.default);
  }
}

class Chooser {
  // An `optional` chooser may be left without a decoder.
  constructor(parent, label, optional) {
    this.optional = optional;
    this.select = element("select", "", "", { ariaLabel: label });
    this.summary = element("p", "summary");
    this.controls = element("div", "controls");
    this.field = element("input", "spec", "", { spellcheck: false, autocapitalize: "off", ariaLabel: `${label}'s spec` });
    this.details = element("details");
    this.details.append(
      element("summary", "", "Settings"),
      this.controls,
      labelled("Spec", this.field, "The same choice as text, for --decoder or the API."),
    );
    const group = element("div", "chooser", "", { role: "group", ariaLabel: `${label} and its settings` });
    group.append(labelled(label, this.select), this.summary, this.details);
    parent.append(group);

    this.select.oninput = () => this.choose(this.find(this.select.value)?.spec ?? "");
    this.field.oninput = () => this.drawControls();
    this.offer([]);
  }

  get spec() {
    return this.field.value.trim();
  }

  find(name) {
    return this.decoders.find((decoder) => decoder.name === name);
  }

  offer(decoders) {
    this.decoders = decoders;
    this.drawControls();
  }

  choose(spec) {
    this.field.value = spec;
    this.drawControls();
  }

  drawControls() {
    const [name, values] = parseSpec(this.spec);
    const decoder = this.find(name);
    const options = this.decoders.map((each) => new Option(each.name));
    if (name && !decoder) options.push(new Option(name));
    if (this.optional || !name) options.push(new Option(this.optional ? "none" : "the model's own", ""));
    this.select.replaceChildren(...options);
    this.select.value = name;
    this.summary.textContent = decoder?.summary ?? (name && this.decoders.length ? "Not known to suit this model." : "");

    const controls = (decoder?.settings ?? []).map((setting) => new Control(setting, values.get(setting.key)));
    this.controls.replaceChildren(...controls.map(({ setting, node }) => labelled(setting.key, node, setting.meaning)));
    this.controls.oninput = () => {
      const changed = controls.filter(({ setting, value }) => value !== setting.default);
      const settings = changed.map(({ setting, value }) => `${setting.key}=${value}`).join(",");
      this.field.value = settings ? `${name}:${settings}` : name;
    };
  }
}
