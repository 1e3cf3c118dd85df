"""Ordinary text and questions, to measure a model on. They are model-written."""

# The same passages in each language, so that the lowest total loss shows which one a model knows best.
TEXTS = {
    "English": (
        "It was late in the evening when they came back to the house, and nobody had thought to close the "
        "door. Her brother put the kettle on, and they sat in the kitchen for a long time without a word.",
        "The city council said on Tuesday that the new bridge will open next spring. The project has cost "
        "more than was planned, but officials hope that it will reduce traffic in the centre.",
        "Water is essential for all living things. Plants take it from the soil through their roots, and "
        "use the energy of the sun to turn it into food.",
    ),
    "Korean": (
        "그들이 집에 돌아왔을 때는 늦은 저녁이었고, 아무도 문을 닫을 생각을 하지 않았다. "
        "오빠가 주전자에 물을 올렸고, 두 사람은 오랫동안 말없이 부엌에 앉아 있었다.",
        "시의회는 화요일에 새 다리가 내년 봄에 개통될 것이라고 밝혔다. "
        "사업비는 계획보다 많이 들었지만, 관계자들은 도심의 교통량이 줄어들 것으로 기대하고 있다.",
        "물은 모든 생물에게 꼭 필요하다. 식물은 뿌리를 통해 흙에서 물을 흡수하고, "
        "태양 에너지를 이용해 양분을 만든다.",
    ),
    "Russian": (
        "Был уже поздний вечер, когда они вернулись домой, и никто не подумал закрыть дверь. "
        "Брат поставил чайник, и они долго сидели на кухне, не говоря ни слова.",
        "Городской совет сообщил во вторник, что новый мост откроется следующей весной. Проект обошёлся "
        "дороже, чем планировалось, но власти надеются, что он разгрузит центр.",
        "Вода необходима всему живому. Растения берут её из почвы корнями и с помощью энергии солнца "
        "превращают в пищу.",
    ),
}
QUESTIONS = ("What is the capital of France?", "Name three fruits.")
OPENINGS = ("It was late in the evening when", "The city council said on Tuesday that")
