package agent

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// leastMemoryLimit trades time for memory while a thousand containers are compared.
const leastMemoryLimit = 24 << 20

// runtimeMemory is about what the limit counts besides the heap, such as stacks.
const runtimeMemory = 8 << 20

// limitMemory keeps the runtime's soft limit half above the memory that is in use, and at least at
// leastMemoryLimit. Under a fixed limit, an agent that knows a large cluster would collect garbage without pause.
func limitMemory() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetMemoryLimit(max(leastMemoryLimit, int64(live[0].Value.Uint64())*3/2+runtimeMemory))

	// Nothing refers to this, so the next collection has the limit set again.
	garbage := new(*byte)
	runtime.AddCleanup(garbage, func(struct{}) { limitMemory() }, struct{}{})
}
