//! Which network cards a GPU uses.

use std::collections::BTreeMap;
use std::path::Path;

/// Each entry there is a link to the device's place in the PCIe tree.
pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// As many as a GPU has to itself on any machine that we know of.
const MOST: usize = 4;

/// Of the `cards`, by their addresses, those that share most of their way with the `gpu`. If that is
/// too many, the ranks of a node take them in turn.
pub fn nearest<T: Copy>(
    devices: &Path,
    gpu: &str,
    local_rank: usize,
    cards: impl Iterator<Item = (String, T)>,
) -> Vec<T> {
    let place = |address: &str| devices.join(address).canonicalize().unwrap_or_default();
    let (gpu, mut by_nearness) = (place(gpu), BTreeMap::<_, BTreeMap<_, _>>::new());
    for (address, card) in cards {
        let shared = (place(&address).iter().zip(&gpu))
            .take_while(|(ours, theirs)| ours == theirs)
            .count();
        // A card's first offer is its best.
        by_nearness
            .entry(shared)
            .or_default()
            .entry(address)
            .or_insert(card);
    }
    let cards = by_nearness.pop_last().unwrap_or_default().1;
    let skipped = if cards.len() > MOST {
        local_rank * MOST
    } else {
        0
    };
    (cards
        .values()
        .cycle()
        .skip(skipped)
        .take(cards.len().min(MOST)))
    .copied()
    .collect()
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_gpu_takes_the_cards_behind_its_own_switch_or_else_a_share_of_all() {
        let root = tempfile::tempdir().unwrap();
        let places = [
            "0/left/g0",
            "0/left/a",
            "0/left/b",
            "0/right/g1",
            "0/right/c",
            "1/g2",
            "2/d",
            "2/e",
            "2/f",
        ];
        for place in places.map(|place| root.path().join("tree").join(place)) {
            fs::create_dir_all(&place).unwrap();
            std::os::unix::fs::symlink(&place, root.path().join(place.file_name().unwrap()))
                .unwrap();
        }
        for (gpu, local_rank, due) in [
            ("g0", 5, "ab"),
            ("g1", 0, "c"),
            ("g2", 0, "abcd"),
            ("g2", 1, "efab"),
            ("unknown", 0, "abcd"),
        ] {
            let cards = "fedcbaa".chars().map(|card| (card.to_string(), card));
            assert_eq!(
                String::from_iter(nearest(root.path(), gpu, local_rank, cards)),
                due,
                "{gpu}"
            );
        }
    }
}
