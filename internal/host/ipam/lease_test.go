package ipam_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/pkg/lock"
)

var (
	addr    = netip.MustParseAddr("10.0.0.2")
	web, db = ipam.Owner{ContainerID: "web", IfName: "eth0"}, ipam.Owner{ContainerID: "db", IfName: "eth0"}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dirWith(t *testing.T, files map[string]string) ipam.Dir {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return ipam.Dir(dir)
}

func TestOfReadsBothFormatsAndNoOtherFile(t *testing.T) {
	dir := dirWith(t, map[string]string{
		"10.0.0.2": "web\r\neth0", "fd00::2": "web\n",
		"10.0.0.3": "web\r\neth1", "10.0.0.4": "web2\r\neth0", "10.0.0.5": "", "last_reserved_ip.0": "web", "lock": "",
	})
	held, err := dir.Of(web)
	got := map[string]bool{}
	for _, l := range held {
		got[l.Addr.String()] = true
	}
	if err != nil || len(got) != 2 || !got["10.0.0.2"] || !got["fd00::2"] {
		t.Errorf("got %v, %v", held, err)
	}
	if held, err := (dir + "/missing").Of(web); held != nil || err != nil {
		t.Errorf("a missing directory gave %v, %v", held, err)
	}
}

func TestReserveTakesOnlyWhatHasNoKnownOwner(t *testing.T) {
	for content, want := range map[string]ipam.Owner{"": web, "\x00\x00\x00": web, ipam.UnknownOwner.ContainerID + "\r\n": web, "db\r\neth0": db} {
		dir := dirWith(t, map[string]string{addr.String(): content})
		holder, err := dir.Reserve(t.Context(), addr, web)
		if l, _ := dir.Read(addr); err != nil || holder != want || l.Owner != want {
			t.Errorf("%q: holder %v, file %v, %v; want %v", content, holder, l.Owner, err, want)
		}
	}
}

func TestReleaseSparesASuccessor(t *testing.T) {
	dir := dirWith(t, map[string]string{addr.String(): "web\r\neth0"})
	old, _ := dir.Read(addr)
	must(t, dir.Release(t.Context(), old))
	_, err := dir.Reserve(t.Context(), addr, db)
	must(t, err)
	must(t, dir.Release(t.Context(), old))
	if l, _ := dir.Read(addr); l.Owner != db {
		t.Errorf("the lease is %+v", l)
	}
}

func TestChangesWaitForHostLocal(t *testing.T) {
	dir := dirWith(t, map[string]string{addr.String(): ""})
	held, err := lock.Try(filepath.Join(string(dir), "lock"))
	must(t, err)
	defer held.Release()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	halfWritten, _ := dir.Read(addr)
	_, err = dir.Reserve(ctx, addr, web)
	if !errors.Is(err, lock.ErrHeld) || !errors.Is(dir.Release(ctx, halfWritten), lock.ErrHeld) {
		t.Errorf("a change went ahead under host-local's lock: %v", err)
	}
}
