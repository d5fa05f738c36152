package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// InstallDir is the sandbox's /opt/cni/bin, after Install.
const InstallDir = "/run/lab/cni/bin"

// Release is one that the Makefile pins. Its value is its directory in build/.
type Release string

// The releases that tests upgrade from.
const (
	LastRelease Release = "released"
	// FirstRelease is 1.0.0, whose records and rules a later release has to convert.
	FirstRelease Release = "first-release"
)

// EachRelease runs test once for each release.
func EachRelease(t *testing.T, test func(t *testing.T, release Release)) {
	t.Helper()
	Parallel(t)
	t.Run("last", func(t *testing.T) { test(t, LastRelease) })
	t.Run("first", func(t *testing.T) { test(t, FirstRelease) })
}

// InstallRelease installs the last release.
func (h *Host) InstallRelease() {
	h.T.Helper()
	h.Install(LastRelease)
}

// Install puts a release's binaries and the stock plugins in InstallDir, where a
// Network's Add, Check and Del find them from then on. What the release stores then
// names no directory of the checkout.
func (h *Host) Install(release Release) {
	h.T.Helper()
	h.InstallIn(InstallDir, release)
	h.Path = []string{shadowDir, InstallDir}
}

// InstallIn puts a release's binaries and the stock plugins in dir.
func (h *Host) InstallIn(dir string, release Release) {
	h.T.Helper()
	binaries := filepath.Join(Root(), "build", string(release), "bin")
	if _, err := os.Stat(binaries); err != nil {
		h.T.Fatalf("%v; run `make released`", err)
	}
	h.install(binaries, dir)
	h.Sh(fmt.Sprintf("ln -s '%s'/* %s", StockDir(), dir))
}

// Upgrade replaces the binaries in InstallDir with this checkout's, as
// `make install` does.
func (h *Host) Upgrade() {
	h.T.Helper()
	h.UpgradeIn(InstallDir)
}

// UpgradeIn is Upgrade for another directory.
func (h *Host) UpgradeIn(dir string) {
	h.T.Helper()
	h.install(BinDir(), dir)
}

func (h *Host) install(from, to string) {
	h.T.Helper()
	h.Sh(fmt.Sprintf("'%s/scripts/install.sh' %s '%s'/*", Root(), to, from))
}

// RunInstalled runs an operator command of the binary in InstallDir, which must
// succeed, and returns its output.
func (h *Host) RunInstalled(args ...string) []byte {
	h.T.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(h.T.Context(), filepath.Join(InstallDir, "nomad-bridge-cni"), args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "NETCONFPATH="+ConfDir, "CNI_PATH="+InstallDir), &stderr
	out, err := cmd.Output()
	if err != nil {
		h.T.Fatalf("%s: %v\n%s%s", cmd, err, out, stderr.String())
	}
	return out
}

// KeepFixture copies a directory that a release has written to a new one. It refuses
// files that name the checkout, since they would differ from machine to machine.
func (h *Host) KeepFixture(from, to string) {
	h.T.Helper()
	if text := h.Sh("find " + from + "/ -type f -exec cat {} +"); strings.Contains(text, Root()+"/") {
		h.T.Errorf("%s names the checkout:\n%s", from, text)
	}
	if !h.T.Failed() {
		h.Must(os.CopyFS(to, os.DirFS(from)))
	}
}
