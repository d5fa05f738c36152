package dropin

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"

	"nomad-bridge-cni/internal/model/config"
)

func TestEverySettingIsRefusedOrReachesTheNetwork(t *testing.T) {
	samples := map[string]string{
		"backend": `"nftables"`, "portConflict": `"refuse"`, "ingress": `"published"`, "allowFrom": `["192.0.2.0/24"]`, "mtuFrom": `"wg0"`,
		"masquerade": `{"ipv6": false}`, "noMasquerade": `["10.0.0.0/8"]`, "builtin": `true`, "policyFile": `"/etc/policy.json"`,
		"cluster":     `{"ranges": [{"subnet": "10.1.0.0/16", "nodePrefix": 24}]}`,
		"lockTimeout": `"1s"`, "timeout": `"1s"`, "logFile": `"/var/log/cni.log"`, "logLevel": `"debug"`,
	}
	input, err := config.ParseObject([]byte(`{"cniVersion": "1.0.0", "name": "nomad", "type": "bridge", "isGateway": true, "ipMasq": true,
		"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`))
	if err != nil {
		t.Fatal(err)
	}
	schema := config.Schema{policy.Feature{}, cluster.Feature{}}
	plain, _ := entries{}.with(input).assemble(schema, nil, input)
	for _, key := range append(schema.OwnKeys(), "dns", "args", "runtimeConfig", "ipMasq", "disableCheck") {
		settings := parseSettings(schema, fmt.Appendf(nil, `{%q: %s}`, key, cmp.Or(samples[key], "{}")))
		if !slices.Contains(settingKeys(schema), key) {
			if settings.err == nil {
				t.Errorf("%s is accepted, though the runtime's conflist decides it", key)
			}
			continue
		}
		n, err := entries{}.with(input).assemble(schema, settings.keys, input)
		if settings.err != nil || err != nil || reflect.DeepEqual(n, plain) || len(n.Warnings) > 0 {
			t.Errorf("%s with the sample %q has no effect: %v, %v", key, samples[key], settings.err, err)
		}
	}
}
