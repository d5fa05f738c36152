package plugin

import (
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/result"
)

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
