BEGIN TRANSACTION;
CREATE TABLE toolcell_approvals (
	run_id TEXT NOT NULL,
	call_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	digest TEXT NOT NULL,
	state TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	body TEXT NOT NULL,
	PRIMARY KEY (run_id, call_id)
);
INSERT INTO "toolcell_approvals" VALUES('ex_01a2ad27f801d43682d3f616352e015d','c1',0,'d','used',1798205007508,'{"version":1,"value":{"call_id":"c1","digest":"d","state":"approved","expires_at":"2026-12-25T13:23:27.508540Z","decided_by":"bob","decided_at":"2026-12-25T12:23:27.553000Z","reason":null}}');
INSERT INTO "toolcell_approvals" VALUES('ex_01a2ad27f801d43682d3f616352e015d','c2',1,'d','refused',1798205007508,'{"version":1,"value":{"call_id":"c2","digest":"d","state":"refused","expires_at":"2026-12-25T13:23:27.508546Z","decided_by":"bob","decided_at":"2026-12-25T12:23:27.553000Z","reason":"too much"}}');
INSERT INTO "toolcell_approvals" VALUES('ex_01a2ad27f8de1ceda98fc01db4c9b4d6','c1',0,'d','waiting',4798201407716,'{"version":1,"value":{"call_id":"c1","digest":"d","state":"waiting","expires_at":"2122-01-18T17:43:27.716136Z","decided_by":null,"decided_at":null,"reason":null}}');
CREATE TABLE toolcell_notes (
	topic TEXT NOT NULL,
	name TEXT NOT NULL,
	digest TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	value BLOB NOT NULL,
	PRIMARY KEY (topic, name, digest)
);
INSERT INTO "toolcell_notes" VALUES('sources','s%201','9261ceef0b969e70ac20f1510f07a1e0d8db05f20c75161a2ef43b4eba27a7aa',4798201407729,X'63726D');
INSERT INTO "toolcell_notes" VALUES('memory','turn','2b48c62609f94c2bcc8306b84d6e05e2b8acb68d3934e4e11e90ae30ce99501e',4798201407737,X'006D656D6F7279');
CREATE TABLE toolcell_quota_uses (
	name TEXT NOT NULL,
	number BIGINT NOT NULL,
	used_at BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	PRIMARY KEY (name, number)
);
INSERT INTO "toolcell_quota_uses" VALUES('acme%20%C3%BC shop orders.refund',1,1798201407651,5798201407651);
CREATE TABLE toolcell_quotas (
	name TEXT NOT NULL,
	used BIGINT NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "toolcell_quotas" VALUES('acme%20%C3%BC shop orders.refund',1);
CREATE TABLE toolcell_runs (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	subject TEXT NOT NULL,
	policy TEXT NOT NULL,
	session TEXT NOT NULL,
	mode TEXT NOT NULL,
	status TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	writes INTEGER NOT NULL,
	deadline BIGINT,
	ended_at BIGINT,
	holder TEXT,
	cancelled BOOLEAN DEFAULT 0 NOT NULL,
	idempotency_key TEXT,
	request_digest TEXT,
	applied_by TEXT,
	summary TEXT NOT NULL,
	body TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "toolcell_runs" VALUES('ex_01a2ad27f801d43682d3f616352e015d','acme%20%C3%BC','ann','shop','s%201','write','error',1798201407489,1,NULL,1798201407679,'9bd8f59f1a702602cb226a29',0,'key%201','',NULL,'{"version":1,"value":{"id":"ex_01a2ad27f801d43682d3f616352e015d","created_at":"2026-12-25T12:23:27.489144Z","status":"error","error_kind":"denied","policy":"shop","engine":"wasm","mode":"write","subject":"ann","session":"s 1","tool_calls":0,"writes":0,"wall_ms":0.0}}','{"version":1,"value":{"id":"ex_01a2ad27f801d43682d3f616352e015d","created_at":"2026-12-25T12:23:27.489144Z","ended_at":null,"request":{"code":"1","policy":"shop","mode":"write","session":"s 1"},"grant":{"subject":"ann","tenant":"acme ü","scopes":["execute"],"policy":null,"mode":"write","claims":{}},"policy_digest":"p","sandbox":null,"limits":{"memory":268435456,"fuel":50000000000,"timeout":60.0,"output":32768,"tool_calls":1000,"writes":20,"rows":1000000,"tool_result":33554432,"tool_bytes":268435456},"result":{"id":"ex_01a2ad27f801d43682d3f616352e015d","status":"error","stdout":"","stderr":"","result":null,"truncated":false,"error":{"kind":"denied","message":"it ended","line":null,"limit":null,"hint":null},"warnings":[],"calls":[{"server":"orders","tool":"refund","access":"write","status":"ok","call_id":"c1"},{"server":"orders","tool":"refund","access":"write","status":"denied","call_id":"c2"}],"pending":[],"usage":{"engine":"wasm","fuel":0,"fuel_estimated":false,"wall_ms":0.0,"sandbox_ms":0.0,"tool_ms":0.0,"tool_calls":0,"writes":0,"pages_read":0,"rows_read":0,"bytes_read":0,"bytes_returned":0}},"replayable":false,"applies":null,"applied_by":null,"writes":[],"approvals":[{"call_id":"c1","digest":"d","state":"approved","expires_at":"2026-12-25T13:23:27.508540Z","decided_by":"bob","decided_at":"2026-12-25T12:23:27.553000Z","reason":null},{"call_id":"c2","digest":"d","state":"refused","expires_at":"2026-12-25T13:23:27.508546Z","decided_by":"bob","decided_at":"2026-12-25T12:23:27.553000Z","reason":"too much"}]}}');
INSERT INTO "toolcell_runs" VALUES('ex_01a2ad27f8016fd7d2cf9c26afac71d1','acme%20%C3%BC','ann','shop','s%201','dry_run','ok',1798201407489,0,NULL,1798201407611,NULL,0,NULL,NULL,NULL,'{"version":1,"value":{"id":"ex_01a2ad27f8016fd7d2cf9c26afac71d1","created_at":"2026-12-25T12:23:27.489044Z","status":"ok","error_kind":null,"policy":"shop","engine":"wasm","mode":"dry_run","subject":"ann","session":"s 1","tool_calls":0,"writes":0,"wall_ms":0}}','{"version":1,"value":{"id":"ex_01a2ad27f8016fd7d2cf9c26afac71d1","created_at":"2026-12-25T12:23:27.489044Z","ended_at":null,"request":{"code":"1","policy":"shop","mode":"dry_run","session":"s 1"},"grant":{"subject":"ann","tenant":"acme ü","scopes":["execute"],"policy":null,"mode":"write","claims":{}},"policy_digest":"p","sandbox":null,"limits":{"memory":268435456,"fuel":50000000000,"timeout":60.0,"output":32768,"tool_calls":1000,"writes":20,"rows":1000000,"tool_result":33554432,"tool_bytes":268435456},"result":{"id":"ex_01a2ad27f8016fd7d2cf9c26afac71d1","status":"ok","stdout":"","stderr":"","result":null,"truncated":false,"error":null,"warnings":[],"calls":[],"pending":[],"usage":{"engine":"wasm","fuel":0,"fuel_estimated":false,"wall_ms":0,"sandbox_ms":0,"tool_ms":0,"tool_calls":0,"writes":0,"pages_read":0,"rows_read":0,"bytes_read":0,"bytes_returned":0}},"replayable":false,"applies":null,"applied_by":null,"writes":[],"approvals":[]}}');
INSERT INTO "toolcell_runs" VALUES('ex_01a2ad27f8004f9f68b2cd4bd21ef07c','acme%20%C3%BC','ann','shop','s%201','write','ok',1798201407488,0,NULL,1798201407627,NULL,0,NULL,NULL,NULL,'{"version":1,"value":{"id":"ex_01a2ad27f8004f9f68b2cd4bd21ef07c","created_at":"2026-12-25T12:23:27.488701Z","status":"ok","error_kind":null,"policy":"shop","engine":"wasm","mode":"write","subject":"ann","session":"s 1","tool_calls":0,"writes":0,"wall_ms":0}}','{"version":1,"value":{"id":"ex_01a2ad27f8004f9f68b2cd4bd21ef07c","created_at":"2026-12-25T12:23:27.488701Z","ended_at":"2026-12-25T12:23:27.488744Z","request":{"code":"print(''日本語\u0000'')","inputs":{"n":1180591620717411303425},"policy":"shop","engine":"wasm","mode":"write","limits":{"timeout":"5s"},"session":"s 1","output_schema":{"type":"integer"},"seed":7,"now":"2026-12-25T12:23:27.488621Z"},"grant":{"subject":"ann","tenant":"acme ü","scopes":["execute"],"policy":null,"mode":"write","claims":{"region":"eu"}},"policy_digest":"p","sandbox":{"engine":"wasm","version":"3.14","build":"b1"},"limits":{"memory":268435456,"fuel":50000000000,"timeout":60.0,"output":32768,"tool_calls":1000,"writes":20,"rows":1000000,"tool_result":33554432,"tool_bytes":268435456},"result":{"id":"ex_01a2ad27f8004f9f68b2cd4bd21ef07c","status":"ok","stdout":"日本語\u0000\n","stderr":"","result":1180591620717411303425,"truncated":false,"error":null,"warnings":[{"kind":"unread_pages","message":"more"}],"calls":[{"server":"orders","tool":"search","access":"read","status":"ok","call_id":"c1","line":1,"arguments":{"q":"x"},"bytes":9,"rows":2,"start_ms":1.5,"duration_ms":2.5}],"pending":[],"usage":{"engine":"wasm","fuel":0,"fuel_estimated":false,"wall_ms":0,"sandbox_ms":0,"tool_ms":0,"tool_calls":0,"writes":0,"pages_read":0,"rows_read":0,"bytes_read":0,"bytes_returned":0}},"replayable":false,"applies":null,"applied_by":null,"writes":[],"approvals":[]}}');
INSERT INTO "toolcell_runs" VALUES('ex_01a2ad27f8c48c306db02685dbccff28','acme%20%C3%BC','ann','shop','s%201','write','error',1798201407684,1,NULL,1798201407783,'b0cc33cf4874f7e40f55580c',0,NULL,'',NULL,'{"version":1,"value":{"id":"ex_01a2ad27f8c48c306db02685dbccff28","created_at":"2026-12-25T12:23:27.684321Z","status":"error","error_kind":"interrupted","policy":"shop","engine":"wasm","mode":"write","subject":"ann","session":"s 1","tool_calls":0,"writes":0,"wall_ms":0.0}}','{"version":1,"value":{"id":"ex_01a2ad27f8c48c306db02685dbccff28","created_at":"2026-12-25T12:23:27.684321Z","ended_at":"2026-12-25T12:23:27.780000Z","request":{"code":"1","policy":"shop","mode":"write","session":"s 1"},"grant":{"subject":"ann","tenant":"acme ü","scopes":["execute"],"policy":null,"mode":"write","claims":{}},"policy_digest":"p","sandbox":null,"limits":{"memory":268435456,"fuel":50000000000,"timeout":60.0,"output":32768,"tool_calls":1000,"writes":20,"rows":1000000,"tool_result":33554432,"tool_bytes":268435456},"result":{"id":"ex_01a2ad27f8c48c306db02685dbccff28","status":"error","stdout":"","stderr":"","result":null,"truncated":false,"error":{"kind":"interrupted","message":"the process that ran this script stopped before the run ended","line":null,"limit":null,"hint":"Check the run''s writes before running it again: one marked unknown may have happened."},"warnings":[],"calls":[],"pending":[],"usage":{"engine":"wasm","fuel":0,"fuel_estimated":false,"wall_ms":0.0,"sandbox_ms":0.0,"tool_ms":0.0,"tool_calls":0,"writes":0,"pages_read":0,"rows_read":0,"bytes_read":0,"bytes_returned":0}},"replayable":false,"applies":null,"applied_by":null,"writes":[],"approvals":[]}}');
INSERT INTO "toolcell_runs" VALUES('ex_01a2ad27f8de1ceda98fc01db4c9b4d6','acme%20%C3%BC','ann','shop','s%201','write','paused',1798201407710,0,4798201407716,NULL,NULL,0,NULL,'',NULL,'{"version":1,"value":{"id":"ex_01a2ad27f8de1ceda98fc01db4c9b4d6","created_at":"2026-12-25T12:23:27.710638Z","status":"paused","error_kind":null,"policy":"shop","engine":"wasm","mode":"write","subject":"ann","session":"s 1","tool_calls":0,"writes":0,"wall_ms":0}}','{"version":1,"value":{"id":"ex_01a2ad27f8de1ceda98fc01db4c9b4d6","created_at":"2026-12-25T12:23:27.710638Z","ended_at":null,"request":{"code":"1","policy":"shop","mode":"write","session":"s 1"},"grant":{"subject":"ann","tenant":"acme ü","scopes":["execute"],"policy":null,"mode":"write","claims":{}},"policy_digest":"p","sandbox":null,"limits":{"memory":268435456,"fuel":50000000000,"timeout":60.0,"output":32768,"tool_calls":1000,"writes":20,"rows":1000000,"tool_result":33554432,"tool_bytes":268435456},"result":{"id":"ex_01a2ad27f8de1ceda98fc01db4c9b4d6","status":"paused","stdout":"","stderr":"","result":null,"truncated":false,"error":null,"warnings":[],"calls":[{"server":"orders","tool":"refund","access":"write","status":"pending","call_id":"c1"}],"pending":[{"call_id":"c1","reason":"approval","server":"orders","tool":"refund","arguments":{"amount":5},"expires_at":"2122-01-18T17:43:27.716107Z","line":null,"user_may_confirm":false}],"usage":{"engine":"wasm","fuel":0,"fuel_estimated":false,"wall_ms":0,"sandbox_ms":0,"tool_ms":0,"tool_calls":0,"writes":0,"pages_read":0,"rows_read":0,"bytes_read":0,"bytes_returned":0}},"replayable":false,"applies":null,"applied_by":null,"writes":[],"approvals":[]}}');
CREATE TABLE toolcell_states (
	run_id TEXT NOT NULL,
	part INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (run_id, part)
);
INSERT INTO "toolcell_states" VALUES('ex_01a2ad27f8016fd7d2cf9c26afac71d1',0,X'706C616E');
INSERT INTO "toolcell_states" VALUES('ex_01a2ad27f8de1ceda98fc01db4c9b4d6',0,X'006A6F75726E616CFF');
CREATE TABLE toolcell_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT toolcell_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "toolcell_version" VALUES('1');
CREATE TABLE toolcell_writes (
	run_id TEXT NOT NULL,
	call_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	attempt TEXT NOT NULL,
	status TEXT NOT NULL,
	sent_at BIGINT NOT NULL,
	settled_at BIGINT,
	body TEXT NOT NULL,
	PRIMARY KEY (run_id, call_id)
);
INSERT INTO "toolcell_writes" VALUES('ex_01a2ad27f801d43682d3f616352e015d','c1',1,'a8e10b1505d09955','ok',1798201407640,1798201407662,'{"version":1,"value":{"call_id":"c1","server":"orders","tool":"refund","arguments":{"amount":5},"key":"k","status":"unknown","line":null,"sent_at":null,"settled_at":null}}');
INSERT INTO "toolcell_writes" VALUES('ex_01a2ad27f8c48c306db02685dbccff28','c1',1,'c73fe98562185f2d','unknown',1798201407698,NULL,'{"version":1,"value":{"call_id":"c1","server":"orders","tool":"refund","arguments":{},"key":"k","status":"unknown","line":null,"sent_at":null,"settled_at":null}}');
CREATE UNIQUE INDEX toolcell_runs_key ON toolcell_runs (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX toolcell_runs_ended ON toolcell_runs (ended_at);
CREATE INDEX toolcell_runs_status ON toolcell_runs (tenant, status, id);
CREATE INDEX toolcell_runs_subject ON toolcell_runs (tenant, subject, id);
CREATE INDEX toolcell_runs_deadline ON toolcell_runs (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX toolcell_runs_tenant ON toolcell_runs (tenant, id);
CREATE INDEX toolcell_quota_uses_expiry ON toolcell_quota_uses (expires_at);
CREATE INDEX toolcell_notes_expiry ON toolcell_notes (expires_at);
COMMIT;
