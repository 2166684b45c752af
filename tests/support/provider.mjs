// npm's oidc-provider on loopback. Arguments: the folder that it is installed in, and the port.
// The tests set its accounts, keys and faults by POST /control, which answers with the private key.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";

const [folder, port] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));
const state = { accounts: {}, redirect: "http://127.0.0.1/signed-in", claimsInIdToken: false, fault: null };
const page = (body) => `<!doctype html><title>Provider</title>${body}`;
// While the fault is "hang", requests wait here.
const held = [];
let key, provider, serve;

function newKey() {
  const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  key = { ...privateKey.export({ format: "jwk" }), kid: randomUUID() };
}

// Grants must outlive the instance, which is made again when its key rotates.
const stored = new Map();
class Adapter {
  constructor(kind) { this.kind = kind; }
  async upsert(id, value) { stored.set(`${this.kind} ${id}`, structuredClone(value)); }
  async find(id) { return stored.get(`${this.kind} ${id}`); }
  async findByUid(uid) { return this.findBy("uid", uid); }
  async findByUserCode(code) { return this.findBy("userCode", code); }
  findBy(field, wanted) { return [...stored.values()].find((each) => each.kind === this.kind && each[field] === wanted); }
  async consume(id) { (await this.find(id)).consumed = Math.floor(Date.now() / 1000); }
  async destroy(id) { stored.delete(`${this.kind} ${id}`); }
  async revokeByGrantId(grant) { for (const [id, each] of stored) if (each.grantId === grant) stored.delete(id); }
}

function start() {
  const client = {
    redirect_uris: [state.redirect],
    grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
  };
  provider = new Provider(`http://127.0.0.1:${port}`, {
    adapter: Adapter,
    clients: [
      { ...client, client_id: "lab", client_secret: "the-client-secret" },
      { ...client, client_id: "public-lab", token_endpoint_auth_method: "none" },
    ],
    jwks: { keys: [key] },
    cookies: { keys: ["for tests"] },
    claims: { profile: ["preferred_username"], groups: ["groups"] },
    conformIdTokenClaims: !state.claimsInIdToken,
    pkce: { required: () => true },
    // A second use of a refresh token then ends the grant.
    rotateRefreshToken: true,
    findAccount: (_, sub) => state.accounts[sub] && { accountId: sub, claims: () => ({ sub, ...state.accounts[sub] }) },
    // Its own pages would fetch a font from the internet.
    renderError: (context, error) => { context.body = page(JSON.stringify(error)); },
    features: {
      devInteractions: { enabled: false },
      deviceFlow: {
        enabled: true,
        userCodeInputSource: (context, form) => { context.body = page(form); },
        userCodeConfirmSource: (context, form) => { context.body = page(form); },
        successSource: (context) => { context.body = page("Done"); },
      },
    },
  });
  serve = provider.callback();
}

// The person is whoever the browser's cookie "person" names. With none, they decline.
async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const accountId = /person=([\w-]+)/.exec(request.headers.cookie)?.[1];
  if (!accountId) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

newKey();
start();
createServer(async (request, response) => {
  if (request.url === "/control") {
    const { rotate, ...changes } = await json(request);
    Object.assign(state, changes);
    if (rotate) newKey();
    if (rotate || "redirect" in changes || "claimsInIdToken" in changes) start();
    if (!state.fault) for (const each of held.splice(0)) serve(...each);
    response.end(JSON.stringify({ key, held: held.length }));
  } else if (state.fault === "hang") held.push([request, response]);
  else if (state.fault === "drop") request.socket.destroy();
  else if (state.fault) response.writeHead(state.fault.status).end(state.fault.body);
  else if (request.url.startsWith("/interaction/")) await interact(request, response);
  else serve(request, response);
}).listen(port, "127.0.0.1", () => console.log("listening"));
