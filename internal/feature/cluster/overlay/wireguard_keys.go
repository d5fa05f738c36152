package overlay

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
)

// Keys are the node's private keys, one for each network that encrypts. No key leaves this package,
// and no error quotes one.
type Keys struct {
	// Dir has a directory for each network.
	Dir string
}

// keyFile has a private key, as `wg genkey` prints it.
const keyFile = "wireguard.key"

var errKeyLost = errors.New("this node's private key is lost; start nomad-bridge-agent, which makes a new one and tells the other nodes")

func (k Keys) path(network string) string { return filepath.Join(k.Dir, network, keyFile) }

// Public returns a network's public key. It makes a new pair if the private key is missing or damaged.
// It needs no lock, since only the agent calls it.
func (k Keys) Public(network string) (string, error) {
	private, err := k.private(network)
	if errors.Is(err, errKeyLost) {
		private, err = k.generate(network)
	}
	if err != nil {
		return "", fmt.Errorf("keep the WireGuard key: %w", err)
	}
	return private.PublicKey().String(), nil
}

func (k Keys) generate(network string) (wgtypes.Key, error) {
	private, err := wgtypes.GeneratePrivateKey()
	if err != nil {
		return wgtypes.Key{}, err
	}
	return private, ledger.WriteDurable(k.path(network), []byte(private.String()+"\n"))
}

func (k Keys) private(network string) (wgtypes.Key, error) {
	text, err := files.ReadRaw(k.path(network))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return wgtypes.Key{}, err
	}
	private, err := wgtypes.ParseKey(strings.TrimSpace(string(text)))
	if err != nil || private == (wgtypes.Key{}) {
		return wgtypes.Key{}, errKeyLost
	}
	return private, nil
}

// privateFor returns the private key that belongs to the public one which the peers know.
func (k Keys) privateFor(network, public string) (wgtypes.Key, error) {
	private, err := k.private(network)
	if err == nil && private.PublicKey().String() != public {
		return wgtypes.Key{}, errKeyLost
	}
	return private, err
}

// isKey reports whether a node's variable has a public key that can be used.
func isKey(text string) bool {
	key, err := wgtypes.ParseKey(text)
	return err == nil && key != wgtypes.Key{} && key.String() == text
}
