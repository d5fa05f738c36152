package journal

import (
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/clusteripam/pool"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// stored is a file as this release writes it. Later ones must still read it.
const stored = `{"version":1,"name":{"namespace":"default","label":"db"},` +
	`"holder":{"claim":"ABC","container":"../c","ifName":"eth0","node":"n1","job":"default/db","since":"2026-01-02T03:04:05Z"},` +
	`"netns":"/run/netns/c","blocks":["192.0.2.64"],"addresses":["192.0.2.100"]}`

var attachment = pool.Attachment{ContainerID: "../c", IfName: "eth0"}

func TestLifeOfAClaim(t *testing.T) {
	d := Dir(t.TempDir())
	must(t, d.Create())
	claim := &pool.Claim{
		Lease: pool.Lease{
			Name:   pool.Name{Namespace: "default", Label: "db"},
			Holder: pool.Holder{Claim: "ABC", Attachment: attachment, Node: "n1", Job: "default/db", Since: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)},
		},
		Netns: "/run/netns/c", Blocks: []netip.Addr{netip.MustParseAddr("192.0.2.64")}, Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.100")},
	}
	must(t, d.Save(claim))
	if data, _ := os.ReadFile(d.livePath(attachment)); string(data) != stored {
		t.Errorf("the format has changed:\n%s", data)
	}
	must(t, d.Withdraw(attachment))
	must(t, d.Withdraw(attachment))
	live, _ := d.AllLive()
	if withdrawn, err := d.Withdrawn(); len(live) != 0 || !reflect.DeepEqual(withdrawn, []*pool.Claim{claim}) {
		t.Errorf("live %v, withdrawn %v, %v", live, withdrawn, err)
	}
	must(t, d.Forget(claim))
	must(t, d.Forget(claim))
	if withdrawn, err := d.Withdrawn(); len(withdrawn) != 0 || err != nil {
		t.Errorf("withdrawn %v, %v", withdrawn, err)
	}
}

func TestUnreadableFileIsKeptAndFailsNoDel(t *testing.T) {
	for content, phrase := range map[string]string{"": "damaged", `{"version":1}`: "damaged", `{"version":2,"holder":3}`: "upgrade"} {
		d := Dir(t.TempDir())
		must(t, d.Create())
		must(t, os.WriteFile(d.livePath(attachment), []byte(content), 0o600))
		_, liveErr := d.Live(attachment)
		must(t, d.Withdraw(attachment))
		_, laterErr := d.Withdrawn()
		for _, err := range []error{liveErr, laterErr} {
			if err == nil || !strings.Contains(err.Error(), phrase) {
				t.Errorf("%q: got %v, want %q", content, err, phrase)
			}
		}
	}
}
