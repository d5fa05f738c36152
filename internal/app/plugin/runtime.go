package plugin

import (
	"runtime/debug"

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
// is a tenth of the call's work, and can be done on another processor.
func warmUp(command config.Command) {
	ledger.WarmUp()
	if command != config.Add {
		return
	}
	if res, err := result.Decode([]byte(`{"interfaces":[{}],"ips":[{"address":"0.0.0.0/0"}],"routes":[{"dst":"0.0.0.0/0"}]}`)); err == nil {
		config.Marshal(res)
	}
}
