-- A state file of format 2: a job that has finished, after a failure that cost 10 s and a step.
-- Every release must open it, so never edit it.
PRAGMA application_id = 1701602848;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL, event BLOB NOT NULL);
INSERT INTO "events" VALUES(1,'default',X'080111CE8ABF5DD1CDDA411A0764656661756C7422057374617274320573746172743A10612073746172747320746865206A6F624001');
INSERT INTO "events" VALUES(2,'default',X'080211CE8ABF5DD1CDDA411A0764656661756C7422046A6F696E2A0161320573746172743A19697420776173207468657265206174207468652073746172744001');
INSERT INTO "events" VALUES(3,'default',X'080311CE8ABF5DD1CDDA411A0764656661756C7422046A6F696E2A0162320573746172743A19697420776173207468657265206174207468652073746172744001');
INSERT INTO "events" VALUES(4,'default',X'0804117B06C05DD1CDDA411A0764656661756C7422076661696C7572652A0162320C646973636F6E6E65637465643A1769747320636F6E6E656374696F6E20776173206C6F7374400148015900000000000024406001');
INSERT INTO "events" VALUES(5,'default',X'0805117B06C05DD1CDDA411A0764656661756C7422087265636F7665727932087265636F766572793A1A623A2069747320636F6E6E656374696F6E20776173206C6F737440024801');
INSERT INTO "events" VALUES(6,'default',X'080611C046415ED1CDDA411A0764656661756C74220666696E697368320666696E6973683A1C6120726561636865642074686520656E642C20616E64206C6561647340034802');
CREATE TABLE history (job TEXT NOT NULL, part TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (job, part));
INSERT INTO "history" VALUES('default','figures','{"loss": 0.5, "checkpoint_time": null, "phase_end": 0, "longest_pause": 0.0, "pauses": [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], "paused_seconds": 0.0, "paused_generation": 0, "interval": 0.5, "events": [["start", "start", 1], ["join", "start", 2], ["failure", "disconnected", 1], ["recovery", "recovery", 1], ["finish", "finish", 1]], "ledger": {"began": 1798784334.99875, "lost_seconds": 10.0, "steps_redone": 1, "generation": 2, "is_finished": true, "marks": [[0, 0.0, 0.0], [1, 40.0, 0.0], [2, 30.020226001739502, 0.0]], "unsettled": []}, "lost_seconds": {"failure": 10.0}, "uncharged": []}');
INSERT INTO "history" VALUES('default','points','[[1798784374.992847, 0.0, null], [1798784375.533966, 0.0, 0.5], [1798784376.0386417, 0.0, 0.5], [1798784376.544487, 0.0, 0.5]]');
CREATE TABLE jobs (name TEXT PRIMARY KEY, record TEXT NOT NULL);
INSERT INTO "jobs" VALUES('default','{"name": "default", "incarnation": "7e52d1752fbd400f95752c79f19d51a4", "description": {}, "total_steps": 0, "stage": "finished", "reason": "a reached the end, and leads", "members": {"eefeeef45f7d48ef81c9125a6b3329c0": "a"}, "removals": [], "current": {"number": 3, "members": ["eefeeef45f7d48ef81c9125a6b3329c0"], "holders": 1}, "go": null, "last_number": 3, "fence": "", "verdict": {"number": 3, "members": ["eefeeef45f7d48ef81c9125a6b3329c0"], "holders": 1}, "verdict_kind": "FINISH", "verdict_ballots": 2, "leader": "eefeeef45f7d48ef81c9125a6b3329c0", "ballots": 2, "step": 2, "shard": 2, "first_shard": 0, "trained": true, "crash_step": 0, "crashes": 0}');
CREATE INDEX events_by_job ON events (job, id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',6);
COMMIT;
