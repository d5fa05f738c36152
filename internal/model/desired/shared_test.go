package desired_test

import (
	"reflect"
	"testing"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Only a call that leaves the shared state as it is can take the fast path.
func TestWhichCallsLeaveTheSharedStateAsItIs(t *testing.T) {
	noMasq := apps.with(func(c *conflist) { c.ipMasq = false })
	jumbo := apps.with(func(c *conflist) { c.mtu = 9000 })
	onLAN := apps.with(func(c *conflist) { c.kind, c.ipMasq = lan, false })
	web := apps.attach("web", 2, tcp(8080))
	next := apps.attach("next", 3, tcp(8081))
	for name, c := range map[string]struct {
		ledger desired.Snapshot
		rec    *model.Attachment
		want   bool
	}{
		"the start of an ADD":               {ledgerOf([]conflist{apps}), apps.intent("web"), true},
		"the first container":               {ledgerOf([]conflist{apps}), web, true},
		"another":                           {ledgerOf([]conflist{apps}, web), next, true},
		"the last DEL":                      {ledgerOf([]conflist{apps}, web), web.In(model.Removing), true},
		"a network that is not stored":      {ledgerOf(nil), web, false},
		"other masquerading than the rest":  {ledgerOf([]conflist{noMasq}, web), noMasq.attach("next", 3), false},
		"one more of the stored setting":    {ledgerOf([]conflist{noMasq}, web, noMasq.attach("new", 4)), noMasq.attach("next", 3), true},
		"one more of the earlier setting":   {ledgerOf([]conflist{noMasq}, web, noMasq.attach("new", 4)), next, false},
		"the last DEL of an earlier copy":   {ledgerOf([]conflist{jumbo}, web), web.In(model.Removing), false},
		"a DEL that leaves one of its copy": {ledgerOf([]conflist{jumbo}, web, next), web.In(model.Removing), true},
		"a container that is a subnet":      {ledgerOf([]conflist{onLAN}), onLAN.attach("web", 2, tcp(8080)), false},
	} {
		before := desired.Of(c.ledger, desired.Facts{}).Shared()
		after := desired.Of(c.ledger.With(c.rec), desired.Facts{}).Shared()
		if got := reflect.DeepEqual(before, after); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
