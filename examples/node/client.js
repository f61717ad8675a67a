// Streams a reply through stubs generated from protos/. Usage: npm install && npm run generate && node client.js [HOST:PORT]
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { GatewayService } from "./generated/splitfire/v1/gateway_pb.js";

const address = process.argv[2] ?? "127.0.0.1:50051";
const client = createClient(GatewayService, createGrpcTransport({ baseUrl: `http://${address}` }));

const request = {
  messages: [{ role: "user", content: "What is the capital of France?" }],
  sampling: { maxTokens: 16, temperature: 0 },
};
for await (const response of client.generate(request)) {
  process.stdout.write(response.text);
  if (response.usage) console.log(`\n(${response.usage.completionTokens} tokens)`);
}
