// Starts Swagger UI. Its default validator is on another host.

SwaggerUIBundle({ dom_id: "#docs", url: new URL("docs/openapi.json", location).href, validatorUrl: null });
