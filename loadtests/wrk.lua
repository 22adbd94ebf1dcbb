-- Sends the request in the first argument, and expects the body in the second. The last line printed is the summary.

---@type string, string, table
local message, answer, only_thread

---@param thread table
function setup(thread)
  only_thread = thread
end

---@param args string[]
function init(args)
  message, answer, Wrong = args[1], args[2], 0
end

---@return string
function request()
  return message
end

---@param status integer
---@param body string
function response(status, _, body)
  if status ~= 200 or body ~= answer then
    Wrong = Wrong + 1
  end
end

---@param summary table
---@param latency table
function done(summary, latency)
  local errors = summary.errors
  local failed = only_thread:get("Wrong") + errors.connect + errors.read + errors.write + errors.timeout
  local p50, p99, p999 = latency:percentile(50), latency:percentile(99), latency:percentile(99.9)
  print(string.format("[%d,%d,%d,%d,%d,%d,%d]", failed, summary.requests, summary.duration, p50, p99, p999, latency.max))
end
