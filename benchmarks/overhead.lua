-- wrk's script for the overhead benchmark. Arguments: model, prompt bytes, "true" to stream.
-- Half of a prompt is one of 64 system prompts and half is new, so a prefix index both hits and grows.

local sentence = "A router reads this prompt to choose a server, and then passes it on. "
local template = '{"model":"%s","stream":%s,"max_tokens":1000,"messages":['
  .. '{"role":"system","content":"%d %s"},{"role":"user","content":"%d %s"}]}'
local model, stream, half
local sent = 0

function init(args)
  local bytes = math.floor(tonumber(args[2]) / 2)
  model, stream = args[1], args[3]
  half = sentence:rep(math.ceil(bytes / #sentence)):sub(1, bytes)
end

function request()
  sent = sent + 1
  local body = template:format(model, stream, sent % 64, half, sent, half)
  return wrk.format("POST", "/v1/chat/completions", { ["Content-Type"] = "application/json" }, body)
end

function done(summary)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  io.write(string.format('{"failures": %d, "bytes": %.0f}\n', failures, summary.bytes))
end
