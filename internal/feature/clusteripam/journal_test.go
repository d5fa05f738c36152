package clusteripam

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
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
	d := Journal(t.TempDir())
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
		d := Journal(t.TempDir())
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

func TestWithdrawnOrderIgnoresTheClock(t *testing.T) {
	d, random := Journal(t.TempDir()), rand.New(rand.NewPCG(1, 2))
	must(t, d.Create())
	var want, got []string
	for _, i := range random.Perm(12) {
		id, clock := strconv.Itoa(i), time.Now().Add(time.Duration(random.IntN(200)-100)*time.Hour)
		holder := pool.Holder{Claim: id, Attachment: pool.Attachment{ContainerID: id, IfName: "eth0"}, Since: clock}
		must(t, d.Save(&pool.Claim{Lease: pool.Lease{Holder: holder}}))
		must(t, os.Chtimes(d.livePath(holder.Attachment), clock, clock))
		must(t, d.Withdraw(holder.Attachment))
		want = slices.Insert(want, 0, id)
	}
	claims, err := d.Withdrawn()
	for _, claim := range claims {
		got = append(got, claim.Holder.Claim)
	}
	if !slices.Equal(got, want) || err != nil {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestOutageIgnoresTheClock(t *testing.T) {
	const span = time.Hour
	d := Journal(t.TempDir())
	d.NoteOutage()
	for _, step := range []time.Duration{0, -2 * span, 2 * span} {
		must(t, os.Chtimes(d.outagePath(), time.Time{}, time.Now().Add(step)))
		if !d.OutageWithin(span) {
			t.Errorf("the outage is forgotten after a step of %s", step)
		}
	}
	if d.EndOutage(); d.OutageWithin(span) {
		t.Error("the outage goes on after its end")
	}
	bootID, now := uptime()
	for name, note := range map[string]string{
		"old":              fmt.Sprintf("%s %d\n", bootID, now-span),
		"of another boot":  fmt.Sprintf("00000000-0000-4000-8000-000000000000 %d\n", now),
		"without its time": bootID + "\n",
	} {
		must(t, os.WriteFile(d.outagePath(), []byte(note), 0o600))
		if d.OutageWithin(span) {
			t.Errorf("a note that is %s counts", name)
		}
	}
}
