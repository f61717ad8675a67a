// Calls Generate from several loops until standard input ends, and prints each outcome as a line of JSON.
// Usage: node load.js PROTOS TARGET SERVICE_CONFIG REQUEST
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const [protos, target, serviceConfig, request] = process.argv.slice(2);
const { v1 } = grpc.loadPackageDefinition(loadSync("splitfire/v1/gateway.proto", { includeDirs: [protos] })).splitfire;
const client = new v1.GatewayService(target, grpc.credentials.createInsecure(), { "grpc.service_config": serviceConfig });

let running = true;
process.stdin.on("end", () => (running = false)).resume();

async function loop() {
  while (running) {
    let text = "";
    try {
      for await (const response of client.Generate(JSON.parse(request))) text += response.text ?? "";
    } catch (error) {
      text = `failed: ${error.message}`;
    }
    console.log(JSON.stringify(text));
  }
}

await Promise.all([loop(), loop()]);
client.close();
