package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// InstallDir is the sandbox's /opt/cni/bin, after InstallRelease.
const InstallDir = "/run/lab/cni/bin"

// ReleasedDir holds the binaries of the release that the Makefile pins.
func ReleasedDir() string { return filepath.Join(Root(), "build", "released", "bin") }

// InstallRelease puts the released binaries and the stock plugins in InstallDir,
// where a Network's Add, Check and Del find them from then on. What the release
// stores then names no directory of the checkout.
func (h *Host) InstallRelease() {
	h.T.Helper()
	if _, err := os.Stat(ReleasedDir()); err != nil {
		h.T.Fatalf("%v; run `make released`", err)
	}
	h.install(ReleasedDir())
	h.Sh(fmt.Sprintf("ln -s '%s'/* %s", StockDir(), InstallDir))
	h.Path = []string{shadowDir, InstallDir}
}

// Upgrade replaces the binaries in InstallDir with this checkout's, as
// `make install` does.
func (h *Host) Upgrade() {
	h.T.Helper()
	h.install(BinDir())
}

func (h *Host) install(from string) {
	h.T.Helper()
	h.Sh(fmt.Sprintf("'%s/scripts/install.sh' %s '%s'/*", Root(), InstallDir, from))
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
