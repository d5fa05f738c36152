package clusteripam

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/pkg/lock"
)

// releasedFixture is a journal as commit 5d4da51 left it, after the calls in
// test/cluster/released_test.go. Never edit it: nodes keep theirs across an upgrade.
const releasedFixture = "testdata/v1"

func releasedJournal(t *testing.T) Journal {
	t.Helper()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(releasedFixture)))
	return Journal(dir)
}

// describeClaims spells out every field, without going through the file format.
func describeClaims(claims []*pool.Claim) (lines []string) {
	for _, c := range claims {
		h := c.Holder
		lines = append(lines, fmt.Sprintf("%s %s@%s on %s since %s job=%s name=%s netns=%s blocks=%v addresses=%v",
			h.Claim, h.ContainerID, h.IfName, h.Node, h.Since.Format(time.RFC3339Nano), h.Job, c.Name, c.Netns, c.Blocks, c.Addrs))
	}
	slices.Sort(lines) // the files' order goes by their times, which git does not keep
	return lines
}

func TestReleasedJournalIsReadWhole(t *testing.T) {
	d := releasedJournal(t)
	live, err := d.AllLive()
	must(t, err)
	withdrawn, err := d.Withdrawn()
	must(t, err)
	const alloc = "50ab1399-0cc9-1b50-afa0-baf55520306c"
	if got, want := describeClaims(live), []string{
		"FRY6Y34UHZLJ4OQ35AFB6K3XOS killed@eth0 on node-a since 2026-12-25T15:37:22.23505199Z job= name=/ " +
			"netns=/run/netns/killed blocks=[192.0.2.128] addresses=[]",
		"VQ4JTXZSDDPHNYXJOYLXZUPWLY plain@eth0 on node-a since 2026-12-25T15:37:21.07748115Z job= name=/ " +
			"netns=/run/netns/plain blocks=[192.0.2.64 2001:db8:1::100] addresses=[192.0.2.124 2001:db8:1::100]",
		"YQTZ3AKDCOYEGDR7XZSIV7AJV7 " + alloc + "@eth0 on node-a since 2026-12-25T15:37:22.182509118Z job=default/shop name=default/db " +
			"netns=/run/netns/" + alloc + " blocks=[192.0.2.64 2001:db8:1::100] addresses=[192.0.2.127 2001:db8:1::103]",
	}; !slices.Equal(got, want) {
		t.Errorf("live claims:\n got %q\nwant %q", got, want)
	}
	if got, want := describeClaims(withdrawn), []string{
		"INR7KYJJFSR3FWNXCRZ74UUT4Y offline@eth0 on node-a since 2026-12-25T15:37:21.13984305Z job= name=/ " +
			"netns=/run/netns/offline blocks=[192.0.2.64 2001:db8:1::100] addresses=[192.0.2.126 2001:db8:1::102]",
	}; !slices.Equal(got, want) {
		t.Errorf("withdrawn claims:\n got %q\nwant %q", got, want)
	}
}

func TestReleasedClaimsAreSavedUnchanged(t *testing.T) {
	live, err := releasedJournal(t).AllLive()
	must(t, err)
	fresh := Journal(t.TempDir())
	must(t, fresh.Create())
	for _, claim := range live {
		must(t, fresh.Save(claim))
	}
	names, err := fs.Glob(os.DirFS(releasedFixture), "live/*")
	must(t, err)
	if len(names) == 0 {
		t.Fatal("the fixture has no live claim")
	}
	for _, name := range names {
		want, err := os.ReadFile(filepath.Join(releasedFixture, name))
		must(t, err)
		if got, err := os.ReadFile(filepath.Join(string(fresh), name)); !bytes.Equal(got, want) {
			t.Errorf("%s:\n got %s (%v)\nwant %s", name, got, err, want)
		}
	}
}

func TestReleasedClaimsCanBeGivenUp(t *testing.T) {
	d := releasedJournal(t)
	live, err := d.AllLive()
	must(t, err)
	for _, claim := range live {
		if found, err := d.Live(claim.Holder.Attachment); !reflect.DeepEqual(found, claim) {
			t.Errorf("the claim of %s: got %v, %v", claim.Holder, found, err)
		}
		must(t, d.Withdraw(claim.Holder.Attachment))
	}
	withdrawn, err := d.Withdrawn()
	must(t, err)
	for _, claim := range withdrawn {
		must(t, d.Forget(claim))
	}
	if left, err := fs.Glob(os.DirFS(string(d)), "*/*.json"); len(left) > 0 || err != nil {
		t.Errorf("left: %v, %v", left, err)
	}
}

// A call of the release may still be running when its binary is replaced.
func TestReleasedLockKeepsCallsOut(t *testing.T) {
	d := releasedJournal(t)
	held, err := lock.Try(filepath.Join(string(d), "locks", "ba7334202c47db9e071797fe4414dadb"))
	must(t, err)
	defer held.Release()
	if _, err := d.TryLock(pool.Attachment{ContainerID: "killed", IfName: "eth0"}); !errors.Is(err, lock.ErrHeld) {
		t.Errorf("got %v, want %v", err, lock.ErrHeld)
	}
}

func TestReleasedOutageIsSeen(t *testing.T) {
	d := releasedJournal(t)
	if !d.OutageWithin(24 * time.Hour) { // the copy has the time of copying
		t.Error("the outage is not seen")
	}
}
