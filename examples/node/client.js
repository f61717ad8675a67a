// Calls the gRPC API through stubs generated from protos/, with a stream and then with a unary call.
// Usage: npm install && npm run generate && node client.js [HOST:PORT]
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { GatewayService } from "./generated/splitfire/v1/gateway_pb.js";

const address = process.argv[2] ?? "127.0.0.1:50051";
const client = createClient(GatewayService, createGrpcTransport({ baseUrl: `http://${address}` }));
const key = process.env.SPLITFIRE_API_KEY;
const options = { headers: key ? { authorization: `Bearer ${key}` } : {} };

const request = {
  messages: [{ role: "user", content: "What is the capital of France?" }],
  sampling: { maxTokens: 16, temperature: 0 },
};
for await (const response of client.generate(request, options)) {
  process.stdout.write(response.text);
  if (response.usage) console.log(`\n(${response.usage.completionTokens} tokens)`);
}

const whole = await client.complete(request, options);
console.log(whole.completions[0].text);
