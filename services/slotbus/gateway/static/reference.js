// The OpenAPI document, for people.

import { get } from "./api.js";
import { h } from "./dom.js";
import * as ui from "./widgets.js";

export const api = {
  title: "API",
  isStatic: true,
  load: () => get("../../openapi.json"),
  view: (spec) => {
    const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
    );
    const groups = [...Map.groupBy(operations, (operation) => operation.tags[0])];
    return [
      h("div.title", h("h1", "HTTP API"), h("a", { href: "openapi.json" }, "openapi.json")),
      groups.map(([tag, of]) =>
        ui.panel(
          tag,
          null,
          of.map((one) => operationView(one, spec)),
        ),
      ),
    ];
  },
};

function operationView(
  { method, path, description, parameters = [], requestBody, responses },
  spec,
) {
  const fieldsOf = (content) => {
    const schema = content?.["application/json"].schema ?? {};
    const { $ref } = schema.anyOf?.[0] ?? schema;
    const whole = $ref ? spec.components.schemas[typeName({ $ref })] : schema;
    const field = ([name, part]) => ({
      name,
      schema: part,
      required: whole.required?.includes(name),
    });
    const own = Object.entries(whole.properties ?? {}).map(field);
    const item = whole.properties?.items?.items;
    const nested = item?.$ref ? fieldsOf({ "application/json": { schema: item } }) : [];
    return [...own, ...nested.map((one) => ({ ...one, name: `items[].${one.name}` }))];
  };
  const section = (title, fields) => {
    const columns = {
      [title]: (field) => h("code", field.name),
      Type: (field) => typeName(field.schema),
      Default: (field) => (field.required ? "required" : JSON.stringify(field.schema.default)),
      Meaning: (field) => field.schema.description,
    };
    return fields.length > 0 && ui.table(columns, fields, (field) => field.name);
  };
  return h(
    "details",
    h("summary", h("span.badge", method.toUpperCase()), h("code", path), ui.muted(description)),
    section("Parameter", parameters),
    section("Body", fieldsOf(requestBody?.content)),
    section("Answer", fieldsOf(responses[200].content)),
  );
}

function typeName(schema) {
  if (schema.$ref) return schema.$ref.split("/").at(-1);
  if (schema.anyOf) return schema.anyOf.map(typeName).join(" | ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).join(" | ");
  return schema.items ? `list of ${typeName(schema.items)}` : [schema.type].flat().join(" | ");
}
