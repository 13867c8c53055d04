// Drives Toolcell with the TypeScript SDK's client, and prints what it saw as JSON.
// Usage: node client.mjs URL SCRIPT...   The grant is in TOOLCELL_TOKEN.
// It says yes to every form, and waits for the last script to change the list of tools.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import {
  ElicitRequestSchema,
  ToolListChangedNotificationSchema,
} from "@modelcontextprotocol/sdk/types.js";

const [address, ...scripts] = process.argv.slice(2);
const url = new URL(address);
const Transport = url.pathname === "/sse" ? SSEClientTransport : StreamableHTTPClientTransport;
const headers = { Authorization: `Bearer ${process.env.TOOLCELL_TOKEN}` };
const seen = { answers: [], asked: [], errors: [] };

const client = new Client({ name: "node", version: "1" }, { capabilities: { elicitation: {} } });
client.onerror = (error) => seen.errors.push(String(error));
client.setRequestHandler(ElicitRequestSchema, async ({ params }) => {
  seen.asked.push(params.message);
  return { action: "accept", content: { approve: true } };
});
const changed = new Promise((resolve) =>
  client.setNotificationHandler(ToolListChangedNotificationSchema, resolve),
);

await client.connect(new Transport(url, { requestInit: { headers } }));
for (const code of scripts) {
  seen.answers.push(await client.callTool({ name: "execute_python", arguments: { code } }));
}
await changed;
seen.tools = (await client.listTools()).tools;
console.log(JSON.stringify(seen));
await client.close();
