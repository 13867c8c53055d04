// The conformance suite's servers listen on every interface. This keeps them on loopback.
// The public `listen(port, host)` would bind later, and the suite reads the port at once.
import net from "node:net";

const listen = net.Server.prototype._listen2;
if (!listen) throw new Error("this version of Node.js needs another way to bind to loopback");
net.Server.prototype._listen2 = function (address, port, family, ...rest) {
  return listen.call(this, "127.0.0.1", port, 4, ...rest);
};
