package plugin

import (
	"runtime/debug"

	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/result"
)

// prepareRuntime sets Go's runtime up for one short call.
func prepareRuntime(command config.Command) {
	// A soft limit: comparing a thousand containers' rules then costs more garbage
	// collection instead of more memory. Ordinary calls never come near it. Setting it
	// stops all goroutines, so it comes before there are any.
	debug.SetMemoryLimit(18 << 20)
	go warmUp(command)
}

// warmUp has encoding/json build its tables, in the order in which a call needs them. That
// is a tenth of the call's work, and can be done on another processor. Without it an ADD with
// the builtin driver and nftables takes 7% longer.
func warmUp(command config.Command) {
	ledger.WarmUp()
	if command == config.Add {
		const sample = `{"interfaces":[{}],"ips":[{"address":"0.0.0.0/0"}],"routes":[{"dst":"0.0.0.0/0"}]}`
		if res, err := result.Decode([]byte(sample)); err == nil {
			config.Marshal(res)
		}
	}
	history.WarmUp()
}
