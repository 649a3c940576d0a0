-- For server.py. Its argument is a file whose lines are a request's body, then the right answer.
-- wrk does not say which connection a response came on, so give each thread one connection.

local threads, cases, expected = {}, {}, nil
right, wrong, refused = 0, 0, 0

function setup(thread)
  table.insert(threads, thread)
  thread:set("seed", #threads)
end

function init(arguments)
  math.randomseed(seed)
  local lines = io.lines(arguments[1])
  for body in lines do
    table.insert(cases, {request = wrk.format("POST", nil, nil, body), answer = lines() .. "\n"})
  end
end

function request()
  local case = cases[math.random(#cases)]
  expected = case.answer
  return case.request
end

function response(status, _, body)
  if status ~= 200 then
    refused = refused + 1
  elseif body == expected then
    right = right + 1
  else
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local function total(name)
    local sum = 0
    for _, thread in ipairs(threads) do sum = sum + thread:get(name) end
    return sum
  end
  local e = summary.errors
  print(string.format(
    '{"right": %d, "wrong": %d, "errors": %d, "seconds": %f, "p50_ms": %f, "p99_ms": %f}',
    total("right"), total("wrong"), total("refused") + e.connect + e.read + e.write + e.timeout,
    summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
