# A guest for trying abadge-sandbox on a whole system: systemd, cgroup v2,
# AppArmor and sudo. `make vagrant-test` drives it; see docs/vagrant.md.
#
#   BOX=NAME     a public Debian or Ubuntu box (default debian/bookworm64)
#   BOX_DIR=DIR  the box that test/vagrant/build-box wrote to DIR, emulated
box_dir = ENV["BOX_DIR"]

Vagrant.configure("2") do |config|
  config.vm.boot_timeout = 900
  config.vm.synced_folder ".", "/vagrant", disabled: true

  %w[libvirt virtualbox].each do |name|
    config.vm.provider name do |provider|
      provider.cpus = 2
      provider.memory = 4096
    end
  end

  if box_dir
    config.vm.box = "abadge-sandbox/bookworm"
    config.vm.box_url = "file://#{box_dir}/debian.box"
    config.vm.box_check_update = false
    config.vm.guest = :debian
    config.ssh.private_key_path = "#{box_dir}/key"
    config.ssh.insert_key = false
    config.vm.provider "libvirt" do |libvirt|
      libvirt.driver = "qemu"
      # On a busy host, emulated CPUs spend their time waiting for each other.
      libvirt.cpus = 1
      libvirt.disk_driver cache: "unsafe"
      libvirt.kernel = "#{box_dir}/vmlinuz"
      libvirt.initrd = "#{box_dir}/initrd"
      libvirt.cmd_line = "root=/dev/vda rw console=ttyS0 quiet mitigations=off"
      libvirt.graphics_type = "none"
      libvirt.management_network_mode = "none"
    end
  else
    config.vm.box = ENV.fetch("BOX", "debian/bookworm64")
  end

  # The built box has them all already, and no network to ask.
  packages = File.read("#{__dir__}/scripts/packages/guest").split.join(" ")
  config.vm.provision "shell", env: { DEBIAN_FRONTEND: "noninteractive" }, inline: <<~SH
    dpkg -s #{packages} >/dev/null 2>&1 ||
      { apt-get update && apt-get install -y --no-install-recommends #{packages}; }
  SH
end
